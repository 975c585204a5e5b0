// Serves a trigger's service by printing each message, and outlives the server's restarts.

import com.triggerd.v1.Delivery;
import com.triggerd.v1.Invocation;
import com.triggerd.v1.Outcome;
import com.triggerd.v1.OutcomeKind;
import com.triggerd.v1.WorkRequest;
import com.triggerd.v1.WorkResponse;
import com.triggerd.v1.WorkerServiceGrpc;
import io.grpc.Channel;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.Status;
import io.grpc.StatusException;

/** After a break an invocation can come again, with the same idempotency key. */
Outcome handle(Invocation invocation) {
  var outcome = Outcome.newBuilder().setInvocationId(invocation.getId());
  if (invocation.getDeliveriesList().stream().anyMatch(Delivery::getBodyOmitted)) {
    // Success would acknowledge a body that nobody has read. This keeps a dead letter.
    outcome.setKind(OutcomeKind.OUTCOME_KIND_FATAL_ERROR);
    return outcome.setError("the body is too large").build();
  }
  for (var delivery : invocation.getDeliveriesList()) {
    IO.println(delivery.getMessage().getBody().toStringUtf8());
  }
  return outcome.setKind(OutcomeKind.OUTCOME_KIND_SUCCESS).build();
}

void work(Channel channel, String service) throws InterruptedException, StatusException {
  var call = WorkerServiceGrpc.newBlockingV2Stub(channel).work();
  var attach = WorkRequest.Attach.newBuilder().addServices(service);
  call.write(WorkRequest.newBuilder().setAttach(attach).build());
  for (WorkResponse response; (response = call.read()) != null; ) {
    var outcomes = WorkRequest.Outcomes.newBuilder();
    response.getInvocationsList().forEach(invocation -> outcomes.addOutcomes(handle(invocation)));
    call.write(WorkRequest.newBuilder().setOutcomes(outcomes).build());
  }
}

void main(String[] args) throws InterruptedException, StatusException {
  if (args.length != 1) {
    System.err.println("usage: worker SERVICE");
    System.exit(1);
  }
  var address = System.getenv().getOrDefault("TRIGGERD_SERVER", "127.0.0.1:7420");
  var channel = Grpc.newChannelBuilder(address, InsecureChannelCredentials.create()).build();
  while (true) {
    try {
      work(channel, args[0]);
    } catch (StatusException error) {
      if (error.getStatus().getCode() != Status.Code.UNAVAILABLE) {
        throw error;
      }
      System.err.println("reconnecting: " + error.getMessage());
    }
    Thread.sleep(1000);
  }
}
