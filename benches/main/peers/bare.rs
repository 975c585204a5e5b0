//! A tonic server with triggerd's tuning that answers from memory and does nothing else.

use std::{
    convert::Infallible,
    env,
    future::{Ready, ready},
    sync::Arc,
};

use anyhow::Result;
use futures_util::{Stream, stream};
use tonic::{
    Request, Response, Status,
    server::Grpc,
    transport::{self, server::TcpIncoming},
};
use tonic_prost::ProstCodec;
use tower::service_fn;
use triggerd::{
    proto::{
        Chunk, Delivery, Message, ReceiveRequest, ReceiveResponse, ReceiveStreamRequest,
        ReceiveStreamResponse, SendRequest, SendResponse,
        receive_stream_response::{End, Frame},
    },
    transport::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, STREAM_WINDOW_BYTES},
};

use crate::{
    Options,
    body::{Body, CHUNK_BYTES},
    messages,
    process::command,
    server::Server,
};

/// Runs this program again, as the server.
pub async fn start(options: &Options, body: &Body) -> Result<Server> {
    let mut command = command(env::current_exe()?);
    command.args(["--serve-bare", &body.chunks.to_string()]);
    Server::run(command, options.private_dir()?, options.window).await
}

/// Answers `Send` with an id, `Receive` with a message, and every other call as `ReceiveStream`.
pub async fn serve(chunks: u64) -> Result<()> {
    let body = Body::new(chunks);
    let stream = service_fn(move |_: Request<ReceiveStreamRequest>| reply(frames(body.clone())));
    let send = service_fn(|_: Request<SendRequest>| {
        reply(SendResponse { message_ids: vec![messages::message_id(0)] })
    });
    let message = Some(Message { body: messages::body(0), ..Default::default() });
    let receive = service_fn(move |_: Request<ReceiveRequest>| {
        let delivery = Delivery { message: message.clone(), ..Default::default() };
        reply(ReceiveResponse { deliveries: vec![delivery] })
    });
    let calls = Arc::new((stream, receive));
    let service = service_fn(move |request: http::Request<tonic::body::Body>| {
        let calls = calls.clone();
        async move {
            let (stream, receive) = &*calls;
            Ok::<_, Infallible>(match request.uri().path().rsplit('/').next() {
                Some("Send") => Grpc::new(ProstCodec::default()).unary(send, request).await,
                Some("Receive") => {
                    Grpc::new(ProstCodec::default()).unary(receive.clone(), request).await
                }
                _ => {
                    let mut grpc = Grpc::new(ProstCodec::default());
                    grpc.server_streaming(stream.clone(), request).await
                }
            })
        }
    });
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    eprintln!("serving gRPC address={}", incoming.local_addr()?);
    Ok(tuned().serve_with_incoming(service, incoming).await?)
}

pub fn tuned() -> transport::Server {
    transport::Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
}

fn reply<T>(response: T) -> Ready<Result<Response<T>, Status>> {
    ready(Ok(Response::new(response)))
}

fn frames(body: Body) -> impl Stream<Item = Result<ReceiveStreamResponse, Status>> {
    let end = Frame::End(End { size: body.size(), crc32c: body.crc32c });
    let chunks = (0..body.chunks).map(move |index| {
        Frame::Chunk(Chunk { offset: Some(index * CHUNK_BYTES), data: body.chunk(index) })
    });
    stream::iter(chunks.chain([end]).map(|frame| Ok(ReceiveStreamResponse { frame: Some(frame) })))
}
