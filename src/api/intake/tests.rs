use http_body_util::Full;

use super::*;
use crate::fuzzing;

const SEND: &str = "/triggerd.v1.ProducerService/Send";
const PUBLISH: &str = "/triggerd.v1.ProducerService/Publish";

/// A request of about `size` bytes.
fn framed(size: usize) -> Vec<u8> {
    let request = crate::proto::SendRequest { connection: "c".repeat(size), ..Default::default() };
    let bytes = prost::Message::encode_to_vec(&request);
    [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat()
}

async fn all(path: &str, bytes: Vec<u8>, share: &Arc<Share>) -> Result<usize, Reason> {
    let requests = read(Body::new(Full::new(Bytes::from(bytes))), Method::at(path), share.clone());
    let requests: Result<Vec<_>> = requests.boxed().try_collect().await;
    requests.map(|all| all.len()).map_err(|error| error.reason())
}

#[tokio::test]
async fn past_the_limit_only_large_requests_are_refused_until_others_end() {
    let pool = Pool::new(4 << 20);
    let first = Share::of(&pool);
    assert_eq!(all(SEND, framed(3 << 20), &first).await, Ok(1));
    assert_eq!(all(SEND, framed(2 << 20), &Share::of(&pool)).await, Err(Reason::TooMany));
    let others: Vec<_> = (0..40).map(|_| Share::of(&pool)).collect();
    for share in &others {
        assert_eq!(all(SEND, framed(60 << 10), share).await, Ok(1));
    }
    drop((first, others));
    assert_eq!(all(SEND, framed(3 << 20), &Share::of(&pool)).await, Ok(1));
}

#[tokio::test]
async fn only_a_stream_takes_several_requests_and_it_pays_for_one_at_a_time() {
    let (pool, several) = (Pool::new(2 << 20), framed(1 << 20).repeat(5));
    assert_eq!(all(PUBLISH, several.clone(), &Share::of(&pool)).await, Ok(5));
    assert_eq!(all(SEND, several, &Share::of(&pool)).await, Err(Reason::InvalidArgument));
}

#[test]
fn fuzz_requests() {
    let cut = |bytes: &[u8], step: usize| {
        let (mut assembler, mut requests) = (Assembler::new(200), Vec::new());
        for piece in bytes.chunks(step) {
            let mut piece = Bytes::copy_from_slice(piece);
            while !piece.is_empty() {
                match assembler.take_from(&mut piece) {
                    Ok(whole) => requests.extend(whole),
                    Err(error) => return (requests, Err(error.reason())),
                }
            }
        }
        (requests, assembler.finish().map_err(|error| error.reason()))
    };
    // Before the memory is measured, since the first call builds the table.
    let send = Method::at(SEND);
    fuzzing::run("requests", 3000, 1 << 20, |bytes| {
        let (requests, ending) = cut(bytes, usize::MAX);
        assert_eq!(cut(bytes, fuzzing::step(bytes)), (requests.clone(), ending));
        assert!(bytes.starts_with(&requests.concat()));
        assert_eq!(ending.is_ok(), requests.concat() == bytes);
        for request in &requests {
            // Padded with an unknown field, so that it is large enough to be checked.
            let padding = [&[0xfa, 0x07, 0x80, 0x80, 0x09][..], &[0; 9 << 14]].concat();
            let padded = [&padding, &request[PREFIX..]].concat();
            let decoded: Result<crate::proto::SendRequest, _> = prost::Message::decode(&*padded);
            assert!(send.check(&padded).is_ok() || decoded.is_err());
        }
        ending.is_ok()
    });
}
