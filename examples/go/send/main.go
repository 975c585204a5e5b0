// Send sends each text as a message, and prints its id once it is durable.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "example/gen/triggerd/v1"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: send QUEUE TEXT...")
	}
	address := cmp.Or(os.Getenv("TRIGGERD_SERVER"), "127.0.0.1:7420")
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	producer := pb.NewProducerServiceClient(conn)
	for _, text := range os.Args[2:] {
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		response, err := producer.Send(ctx, &pb.SendRequest{
			Destination: os.Args[1],
			Messages:    []*pb.Message{{Body: []byte(text)}},
		})
		cancel()
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(response.MessageIds[0])
	}
}
