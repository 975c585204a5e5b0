// Sends each text as a message, and prints its id once it is durable.

import com.google.protobuf.ByteString;
import com.triggerd.v1.Message;
import com.triggerd.v1.ProducerServiceGrpc;
import com.triggerd.v1.SendRequest;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.StatusException;

void main(String[] args) throws StatusException {
  if (args.length < 2) {
    System.err.println("usage: send QUEUE TEXT...");
    System.exit(1);
  }
  var address = System.getenv().getOrDefault("TRIGGERD_SERVER", "127.0.0.1:7420");
  var channel = Grpc.newChannelBuilder(address, InsecureChannelCredentials.create()).build();
  try {
    var producer = ProducerServiceGrpc.newBlockingV2Stub(channel);
    for (var text : List.of(args).subList(1, args.length)) {
      var message = Message.newBuilder().setBody(ByteString.copyFromUtf8(text));
      var request = SendRequest.newBuilder().setDestination(args[0]).addMessages(message).build();
      var response = producer.withDeadlineAfter(Duration.ofSeconds(30)).send(request);
      IO.println(response.getMessageIds(0));
    }
  } finally {
    channel.shutdownNow();
  }
}
