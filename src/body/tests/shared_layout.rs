//! Writing and reading a shared store, from several servers.

use proptest::{prelude::*, sample::Index};

use super::*;
use crate::testing::seeded;

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn an_upload_that_moves_between_servers_reads_back_from_any_offset(
        size in prop_oneof![
            0..2 * INLINE_LIMIT,
            0..9 * BLOCK,
            (1..40usize).prop_map(|blocks| blocks * BLOCK),
        ],
        chunks in 1..20usize,
        live: bool,
        repeats: bool,
        outages in prop::collection::vec(0..40usize, 0..5),
        (start, budget) in (any::<Index>(), prop_oneof![Just(0), Just(1usize << 26)]),
    ) {
        block_on(async {
            let (mut servers, data, step) = (Rig::sharing(), noise(size), size / chunks + 1);
            let store = servers[0].objects.clone();
            store.repeats.store(repeats, SeqCst);
            let mut committed = 0;
            for calls in outages {
                *store.calls_left.lock() = Some(calls);
                if let Err(error) = servers[0].upload("id", live, &data, step).await {
                    assert_eq!(error.reason(), Reason::StoreUnavailable, "{error}");
                }
                *store.calls_left.lock() = None;
                servers.reverse();
                servers[0].sweep_after(Duration::ZERO).await;
                let status = servers[0].status("id").await.unwrap_or_default();
                assert!(status.committed_size >= committed);
                committed = status.committed_size;
                assert_eq!(status.crc32c, crc_fast::crc32_iscsi(&data[..committed as usize]));
            }
            let id = servers[0].upload("id", live, &data, step).await.unwrap();
            let (message, start) = (servers[1].only_message(), start.index(size + 1));
            assert_eq!(message.id, id);
            servers[1].budget = Budget::new(budget);
            let mut reader = servers[1].reader(&message, start).await.unwrap();
            let mut rest = Vec::new();
            assert_eq!(drain(&mut reader, &mut rest).await.unwrap(), Extent::of(&data));
            assert!(rest == data[start..]);
        });
    }

    #[test]
    fn damage_is_data_loss_and_is_never_passed_on(object: Index, place: Index, harm in 0..3) {
        block_on(async {
            let ([writer, reader], data) = (Rig::sharing(), noise(5 * BLOCK + 9));
            let message = writer.stored(&data).await;
            let names = [writer.objects.names("parts/"), writer.objects.names("bodies/")].concat();
            let name = object.get(&names).clone();
            let (content, version) = writer.objects.objects.lock().remove(&name).unwrap();
            let mut content = content.to_vec();
            let place = place.index(content.len());
            if harm == 0 { content.truncate(place) } else { content[place] ^= 1 }
            if harm < 2 {
                writer.objects.objects.lock().insert(name, (content.into(), version));
            }
            // Without read-ahead, every block's checksum is used.
            let (reader, mut received) = (Rig { budget: Budget::new(0), ..reader }, Vec::new());
            let outcome =
                async { drain(&mut reader.reader(&message, 0).await?, &mut received).await };
            assert_eq!(reason(outcome.await), Reason::BodyLost);
            assert!(data.starts_with(&received));
        });
    }
}

#[tokio::test]
async fn resuming_takes_as_many_calls_at_any_offset() {
    let ([writer, mut reader], data) = (Rig::sharing(), noise(200 * BLOCK));
    let message = writer.stored(&data).await;
    reader.budget = Budget::new(0);
    let mut calls = Vec::new();
    // The first also learns the identity.
    for blocks in [1, 3, 199] {
        writer.objects.calls.store(0, SeqCst);
        reader.reader(&message, blocks * BLOCK + 1).await.unwrap().next().await.unwrap();
        calls.push(writer.objects.calls.load(SeqCst));
    }
    assert!(calls[1] == calls[2] && calls[2] <= 4, "{calls:?}");
}

#[tokio::test]
async fn a_writer_that_another_server_replaced_cannot_harm_the_body() {
    for ending in [None, Some(1)] {
        let ([one, other], data) = (Rig::sharing(), noise(9 * BLOCK));
        let mut stale = one.open("id", false).await;
        stale.append(data.slice(..3 * BLOCK)).await.unwrap();
        until(async || other.status("id").await.unwrap().committed_size == 3 * BLOCK as u64).await;
        let mut newer = other.open("id", false).await;
        newer.append(data.slice(3 * BLOCK..)).await.unwrap();
        until(async || one.status("id").await.unwrap().committed_size == data.len() as u64).await;

        if ending.is_none() {
            stale.append(vec![0; 8 * BLOCK].into()).await.unwrap();
        }
        let expected = ending.map_or(Reason::Superseded, |_| Reason::ChecksumMismatch);
        assert_eq!(reason(stale.finish(ending).await), expected);
        newer.finish(Some(crc_fast::crc32_iscsi(&data))).await.unwrap();
        assert_eq!(one.body_of(&one.only_message()).await.unwrap(), data);
    }
}

#[tokio::test]
async fn a_finish_repeated_on_another_server_sends_nothing() {
    for loses_answer in [false, true] {
        let ([one, other], data) = (Rig::sharing(), noise(5000));
        one.queue.loses_answer.store(loses_answer, SeqCst);
        assert_eq!(one.upload("id", false, &data, 5000).await.is_err(), loses_answer);
        assert_eq!(other.upload("id", false, &data, 5000).await.unwrap(), one.only_message().id);
    }
}

#[tokio::test]
async fn a_live_reader_follows_a_sender_on_another_server_to_its_end_or_abort() {
    for aborts in [false, true] {
        let ([sender, receiver], data) = (Rig::sharing(), noise(3 * BLOCK));
        let mut upload = sender.open("", true).await;
        let message = receiver.only_message();
        let mut reader = receiver.reader(&message, 0).await.unwrap();
        for (start, end) in [(0, 3), (3, BLOCK + 5), (BLOCK + 5, 3 * BLOCK)] {
            upload.append(data.slice(start..end)).await.unwrap();
            let chunk = Piece::Chunk { offset: start as u64, data: data.slice(start..end) };
            assert_eq!(reader.next().await.unwrap(), chunk);
        }
        assert_eq!(upload.finish(aborts.then_some(1)).await.is_err(), aborts);
        let end = drain(&mut reader, &mut Vec::new()).await.map_err(|error| error.reason());
        assert_eq!(end, if aborts { Err(Reason::UploadAborted) } else { Ok(Extent::of(&data)) });
        assert_eq!(sender.objects.names("parts/").is_empty(), aborts);
    }
}

#[tokio::test]
async fn servers_that_start_together_agree_on_one_identity() {
    let ([one, other], data) = (Rig::sharing(), noise(10));
    let (first, second) = tokio::join!(one.stored(&data), other.stored(&data));
    assert_eq!(Manifest::of(&first).unwrap().store, Manifest::of(&second).unwrap().store);
    assert_eq!(other.body_of(&first).await.unwrap(), data);
}

#[tokio::test]
async fn a_store_that_is_away_emptied_or_foreign_loses_no_body() {
    let ([writer, rig], data) = (Rig::sharing(), noise(3 * BLOCK));
    let message = writer.stored(&data).await;
    assert_eq!(reason(Rig::sharing()[0].body_of(&message).await), Reason::StoreUnavailable);

    let mut reader = rig.reader(&message, 0).await.unwrap();
    *rig.objects.calls_left.lock() = Some(0);
    assert_eq!(reason(reader.next().await), Reason::StoreUnavailable);
    *rig.objects.calls_left.lock() = None;
    let contents = std::mem::take(&mut *rig.objects.objects.lock());
    assert_eq!(reason(reader.next().await), Reason::StoreUnavailable);
    assert_eq!(reason(writer.body_of(&message).await), Reason::StoreUnavailable);

    *rig.objects.objects.lock() = contents;
    assert_eq!(drain(&mut reader, &mut Vec::new()).await.unwrap(), Extent::of(&data));
    rig.objects.objects.lock().remove("identity");
    assert_eq!(reason(writer.bodies.put(data).await), Reason::StoreUnavailable);
}
