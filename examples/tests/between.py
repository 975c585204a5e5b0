"""Go-betweens that let a test stop a download at an exact point."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event, Thread

import grpc

from rig import Server
from triggerd.v1 import consumer_pb2 as pb
from triggerd.v1.consumer_pb2_grpc import ConsumerServiceStub


class Relay:
    """Passes TCP on. After `limit` bytes from the server it stalls until `go_on` is set."""

    def __init__(self, server: Server, limit: int) -> None:
        self.port, self.limit = int(server.address.rpartition(":")[2]), limit
        self.passed = 0
        self.go_on = Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with suppress(OSError):
            while True:
                Thread(target=self.serve, args=self.listener.accept()[:1], daemon=True).start()

    def serve(self, client: socket.socket) -> None:
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self.port)) as server,
        ):
            # Node's window is 64 KiB, so every delayed update of it would stall the download.
            for side in client, server:
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Thread(target=self.upstream, args=(client, server), daemon=True).start()
            with suppress(OSError):
                while data := server.recv(1 << 16):
                    self.passed += len(data)
                    if self.passed > self.limit:
                        self.go_on.wait()
                    client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    def upstream(self, client: socket.socket, server: socket.socket) -> None:
        with suppress(OSError):
            while data := client.recv(1 << 16):
                server.sendall(data)

    def close(self) -> None:
        self.go_on.set()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


Frames = Iterator[pb.ReceiveStreamResponse]


class Broken(Exception):
    """Ends a proxied call with UNAVAILABLE."""


class Proxy:
    """Passes a download's calls on to the server. A test overrides the one that it disturbs."""

    def __init__(self, server: Server) -> None:
        self.server = server

    def create(self, request: pb.CreateConsumerRequest) -> pb.Consumer:
        return ConsumerServiceStub(self.server.channel).CreateConsumer(request)

    def read(self, request: pb.ReceiveStreamRequest) -> Frames:
        return ConsumerServiceStub(self.server.channel).ReceiveStream(request)

    def close(self, request: pb.CloseStreamRequest) -> pb.CloseStreamResponse:
        return ConsumerServiceStub(self.server.channel).CloseStream(request)

    @contextmanager
    def serving(self) -> Iterator[str]:
        """Yields its address."""

        def handler(
            call: Callable[[bytes], Iterator[bytes]],
        ) -> grpc.RpcMethodHandler[bytes, bytes]:
            def handle(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
                try:
                    yield from call(request)
                except Broken:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "broken by the test")
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details() or "")

            # On the wire a unary response is a stream of one.
            return grpc.unary_stream_rpc_method_handler(handle)

        def create(request: bytes) -> Iterator[bytes]:
            yield self.create(pb.CreateConsumerRequest.FromString(request)).SerializeToString()

        def read(request: bytes) -> Iterator[bytes]:
            for frame in self.read(pb.ReceiveStreamRequest.FromString(request)):
                yield frame.SerializeToString()

        def close(request: bytes) -> Iterator[bytes]:
            yield self.close(pb.CloseStreamRequest.FromString(request)).SerializeToString()

        calls = {"CreateConsumer": create, "ReceiveStream": read, "CloseStream": close}
        handlers = {name: handler(call) for name, call in calls.items()}
        service = grpc.method_handlers_generic_handler("triggerd.v1.ConsumerService", handlers)
        proxy = grpc.server(ThreadPoolExecutor(4), [service])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            proxy.stop(None).wait()
