import static java.nio.file.StandardOpenOption.CREATE_NEW;
import static java.nio.file.StandardOpenOption.WRITE;

import com.google.protobuf.Duration;
import com.triggerd.v1.CloseStreamRequest;
import com.triggerd.v1.Consumer;
import com.triggerd.v1.ConsumerServiceGrpc;
import com.triggerd.v1.ConsumerServiceGrpc.ConsumerServiceBlockingV2Stub;
import com.triggerd.v1.CreateConsumerRequest;
import com.triggerd.v1.ReceiveStreamRequest;
import com.triggerd.v1.ReceiveStreamResponse;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.Status.Code;
import io.grpc.StatusException;
import java.io.IOException;
import java.nio.channels.Channels;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.util.zip.CRC32C;

/** Saves a queue's next message, of any size, to a new file. Resumes after every break. */
public class Download {
  private final ConsumerServiceBlockingV2Stub consumers;
  private final FileChannel file;
  private final ReceiveStreamRequest.Builder request = ReceiveStreamRequest.newBuilder();
  private final CRC32C crc = new CRC32C();

  Download(ConsumerServiceBlockingV2Stub consumers, String consumer, FileChannel file) {
    this.consumers = consumers;
    this.file = file;
    request.setConsumer(consumer).setTimeout(Duration.newBuilder().setSeconds(5));
  }

  void run() throws InterruptedException, IOException, StatusException {
    while (true) {
      try {
        read();
        if (request.getResumeOnly()) {
          return;
        }
      } catch (StatusException error) {
        var code = error.getStatus().getCode();
        // A restart between End and the close makes the ack id stale.
        var stale = code == Code.FAILED_PRECONDITION && request.getResumeOnly();
        if (code != Code.UNAVAILABLE && !stale) {
          throw error;
        }
        System.err.println("resuming: " + error.getMessage());
        Thread.sleep(1000);
      }
    }
  }

  private void read() throws InterruptedException, IOException, StatusException {
    var frames = consumers.receiveStream(request.build());
    var resume = request.getResumeBuilder();
    var ackId = "";
    for (ReceiveStreamResponse frame; (frame = frames.read()) != null; ) {
      switch (frame.getFrameCase()) {
        case START -> {
          // The server decides: any message but the resumed one starts at 0.
          var start = frame.getStart();
          System.err.println("reading from byte " + start.getOffset());
          if (start.getOffset() == 0) {
            file.truncate(0);
            crc.reset();
          }
          ackId = start.getDelivery().getAckId();
          resume.setMessageId(start.getDelivery().getMessage().getId());
          resume.setBodyToken(start.getBodyToken()).setOffset(start.getOffset());
        }
        case CHUNK -> {
          var data = frame.getChunk().getData();
          data.writeTo(Channels.newOutputStream(file));
          crc.update(data.asReadOnlyByteBuffer());
          resume.setOffset(file.position());
        }
        case END -> {
          if ((int) crc.getValue() != frame.getEnd().getCrc32C()) {
            throw new IOException("the checksum is wrong");
          }
          file.force(true);
          // The file is whole, so no other message may replace it.
          request.setResumeOnly(true);
          consumers.closeStream(CloseStreamRequest.newBuilder().setAckId(ackId).build());
        }
        default -> {}
      }
    }
  }

  static void main(String[] args) throws InterruptedException, IOException, StatusException {
    if (args.length != 2) {
      System.err.println("usage: download QUEUE FILE");
      System.exit(1);
    }
    var address = System.getenv().getOrDefault("TRIGGERD_SERVER", "127.0.0.1:7420");
    var channel = Grpc.newChannelBuilder(address, InsecureChannelCredentials.create()).build();
    var consumers = ConsumerServiceGrpc.newBlockingV2Stub(channel);
    // A named consumer is still there after a restart.
    var consumer = Consumer.newBuilder().setName("download." + args[0]).setDestination(args[0]);
    try {
      consumers.createConsumer(CreateConsumerRequest.newBuilder().setConsumer(consumer).build());
    } catch (StatusException error) {
      if (error.getStatus().getCode() != Code.ALREADY_EXISTS) {
        throw error;
      }
    }
    try (var file = FileChannel.open(Path.of(args[1]), CREATE_NEW, WRITE)) {
      new Download(consumers, consumer.getName(), file).run();
      IO.println("saved " + file.size() + " bytes");
    } finally {
      channel.shutdownNow();
    }
  }
}
