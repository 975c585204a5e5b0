//! The receiving end of a link, as a sender's calls find it.

use futures_util::{TryStreamExt, future::join_all, stream};
use tonic::{Code, Status};
use triggerd::proto::{
    forward_request::{Frame, Hello, Window},
    forward_response::Frame as Answer,
    forward_service_client::ForwardServiceClient,
    *,
};

use crate::{clients::*, forward_rig::*, harness::*};

/// The last answer to one whole call.
async fn call(server: &Server, frames: Vec<Frame>) -> Result<Answer, Status> {
    let hello = Frame::Hello(Hello { sender: "7".repeat(32), ..Default::default() });
    let requests = [hello].into_iter().chain(frames).map(|f| ForwardRequest { frame: Some(f) });
    let mut client = ForwardServiceClient::new(stock_channel(&server.address));
    let answers = client.forward(stream::iter(requests)).await?.into_inner();
    Ok(answers.try_collect::<Vec<_>>().await?.pop().unwrap().frame.unwrap())
}

fn parcel(epoch: u64, sequence: u64, message: Message) -> Parcel {
    Parcel { epoch, sequence, destination: "q".into(), message: Some(message) }
}

/// The frames of a streamed message, with its Finish last.
fn large(sequence: u64, size: usize) -> Vec<Frame> {
    let data = noise(size);
    let finish = Frame::Finish(crc32c(&data));
    let chunk = Frame::Chunk(Chunk { offset: Some(0), data });
    vec![Frame::Large(parcel(1, sequence, message(""))), chunk, finish]
}

#[tokio::test]
async fn a_partial_body_that_the_receiver_loses_is_no_fault_of_the_message() {
    let central = Server::start().await;
    call(&central, large(1, MIB)[..2].to_vec()).await.unwrap_err();
    for file in std::fs::read_dir(central.data_dir().join("bodies/bodies")).unwrap() {
        std::fs::remove_file(file.unwrap().path()).unwrap();
    }
    let answer = eventually(async || call(&central, large(1, MIB)).await.ok()).await;
    assert_eq!(answer, Answer::Confirmed(true));
    assert_eq!(central.depth("q").await, 1);
}

#[tokio::test]
async fn overlapping_calls_of_one_sender_share_a_small_budget() {
    let central = Server::with_config("memory_budget: 8MiB").await;
    let windows = |epoch| {
        let window = |n| Window { parcels: vec![parcel(epoch, n, carrying(&noise(3 * MIB)))] };
        // Each takes all of the budget's incoming half.
        let doubled = |n: u64| [window(2 * n).parcels, window(2 * n + 1).parcels].concat();
        (1..=4).map(|n| Frame::Window(Window { parcels: doubled(n) })).collect()
    };
    let uploads = (1..=8).flat_map(|n| large(n, 1000)).collect();
    let calls = [windows(2), windows(3), windows(4), uploads].map(|frames| call(&central, frames));
    for answer in tokio::time::timeout(PATIENCE, join_all(calls)).await.unwrap() {
        assert_eq!(answer.unwrap(), Answer::Confirmed(true));
    }
    assert_eq!(central.depth("q").await, 32);
}

#[tokio::test]
async fn a_window_of_the_wrong_length_ends_the_call() {
    let central = Server::start().await;
    for count in [0, 10_001] {
        let parcels = (1..=count).map(|n| parcel(1, n, message(""))).collect();
        let status = call(&central, vec![Frame::Window(Window { parcels })]).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
    }
}

#[tokio::test]
async fn a_connection_that_leads_to_itself_keeps_its_messages_and_says_so() {
    let mut edge = Edge(Server::start().await);
    let own = config(&format!("triggerd://{}", edge.address), "");
    std::fs::write(edge.dir.path().join("config.yaml"), own).unwrap();
    edge.crash().await;
    edge.send("q", [message("kept")]).await;
    let status = edge.until(|status| !status.last_error.is_empty() || status.received > 0).await;
    assert!(status.last_error.contains("forwards to itself"), "{status:?}");
    assert_eq!(status.depth, 1);
}
