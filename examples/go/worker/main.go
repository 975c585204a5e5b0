// Worker serves a trigger's service by printing each message, and outlives the server's restarts.
package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "example/gen/triggerd/v1"
)

// After a break an invocation can come again, with the same IdempotencyKey.
func handle(invocation *pb.Invocation) *pb.Outcome {
	if slices.ContainsFunc(invocation.Deliveries, (*pb.Delivery).GetBodyOmitted) {
		// Success would acknowledge a body that nobody has read. This keeps a dead letter.
		kind := pb.OutcomeKind_OUTCOME_KIND_FATAL_ERROR
		return &pb.Outcome{InvocationId: invocation.Id, Kind: kind, Error: "the body is too large"}
	}
	for _, delivery := range invocation.Deliveries {
		fmt.Printf("%s\n", delivery.Message.Body)
	}
	return &pb.Outcome{InvocationId: invocation.Id, Kind: pb.OutcomeKind_OUTCOME_KIND_SUCCESS}
}

func work(ctx context.Context, workers pb.WorkerServiceClient, service string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := workers.Work(ctx)
	if err != nil {
		return err
	}
	attach := &pb.WorkRequest_Attach{Services: []string{service}}
	request := &pb.WorkRequest{Frame: &pb.WorkRequest_Attach_{Attach: attach}}
	for {
		// io.EOF means that the call has ended, and Recv tells why.
		if err := call.Send(request); err != nil && err != io.EOF {
			return err
		}
		response, err := call.Recv()
		if err != nil {
			return err
		}
		outcomes := &pb.WorkRequest_Outcomes{}
		for _, invocation := range response.Invocations {
			outcomes.Outcomes = append(outcomes.Outcomes, handle(invocation))
		}
		request = &pb.WorkRequest{Frame: &pb.WorkRequest_Outcomes_{Outcomes: outcomes}}
	}
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: worker SERVICE")
	}
	address := cmp.Or(os.Getenv("TRIGGERD_SERVER"), "127.0.0.1:7420")
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	for {
		err := work(context.Background(), pb.NewWorkerServiceClient(conn), os.Args[1])
		if err != io.EOF && status.Code(err) != codes.Unavailable {
			log.Fatal(err)
		}
		log.Println("reconnecting:", err)
		time.Sleep(time.Second)
	}
}
