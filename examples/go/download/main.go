// Download saves a queue's next message, of any size, to a new file. It resumes after every break.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "example/gen/triggerd/v1"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type download struct {
	consumers pb.ConsumerServiceClient
	file      *os.File
	request   *pb.ReceiveStreamRequest
	crc       uint32
}

func (d *download) run(ctx context.Context) error {
	for {
		err := d.read(ctx)
		// A restart between End and the close makes the ack id stale.
		stale := status.Code(err) == codes.FailedPrecondition && d.request.ResumeOnly
		if stale || status.Code(err) == codes.Unavailable {
			log.Println("resuming:", err)
			time.Sleep(time.Second)
		} else if err != nil || d.request.ResumeOnly {
			return err
		}
	}
}

func (d *download) read(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	frames, err := d.consumers.ReceiveStream(ctx, d.request)
	if err != nil {
		return err
	}
	var ackID string
	for {
		response, err := frames.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		switch frame := response.Frame.(type) {
		case *pb.ReceiveStreamResponse_Start_:
			// The server decides: any message but the resumed one starts at 0.
			start := frame.Start
			log.Println("reading from byte", start.Offset)
			if start.Offset == 0 {
				d.crc = 0
				err = d.file.Truncate(0)
			}
			ackID = start.Delivery.AckId
			d.request.Resume = &pb.ResumePoint{
				MessageId: start.Delivery.Message.Id,
				BodyToken: start.BodyToken,
				Offset:    start.Offset,
			}
		case *pb.ReceiveStreamResponse_Chunk:
			_, err = d.file.Write(frame.Chunk.Data)
			d.crc = crc32.Update(d.crc, castagnoli, frame.Chunk.Data)
			d.request.Resume.Offset += uint64(len(frame.Chunk.Data))
		case *pb.ReceiveStreamResponse_End_:
			if d.crc != frame.End.Crc32C {
				return errors.New("the checksum is wrong")
			}
			if err := d.file.Sync(); err != nil {
				return err
			}
			// The file is whole, so no other message may replace it.
			d.request.ResumeOnly = true
			_, err = d.consumers.CloseStream(ctx, &pb.CloseStreamRequest{AckId: ackID})
		}
		if err != nil {
			return err
		}
	}
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: download QUEUE FILE")
	}
	ctx, queue, path := context.Background(), os.Args[1], os.Args[2]
	address := cmp.Or(os.Getenv("TRIGGERD_SERVER"), "127.0.0.1:7420")
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	consumers := pb.NewConsumerServiceClient(conn)
	// A named consumer is still there after a restart.
	consumer := &pb.Consumer{Name: "download." + queue, Destination: queue}
	_, err = consumers.CreateConsumer(ctx, &pb.CreateConsumerRequest{Consumer: consumer})
	if err != nil && status.Code(err) != codes.AlreadyExists {
		log.Fatal(err)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o666)
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	request := &pb.ReceiveStreamRequest{
		Source:  &pb.ReceiveStreamRequest_Consumer{Consumer: consumer.Name},
		Timeout: durationpb.New(5 * time.Second),
	}
	d := download{consumers: consumers, file: file, request: request}
	if err := d.run(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println("saved", request.Resume.Offset, "bytes")
}
