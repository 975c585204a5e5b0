use std::{fs, os::unix::fs::PermissionsExt};

use proptest::{prelude::*, sample::Index};

use super::*;
use crate::testing::seeded;

/// Sizes and offsets at and around block boundaries.
fn position() -> impl Strategy<Value = usize> {
    let within = prop_oneof![Just(0), Just(1), Just(BLOCK - 1), 0..BLOCK];
    (prop_oneof![0..3usize, 0..70usize], within).prop_map(|(blocks, rest)| blocks * BLOCK + rest)
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_offset_gives_the_rest_and_the_whole_checksum(
        (one, other) in (position(), position()),
        chunk_size in prop_oneof![Just(0), 1000..3_000_000usize],
        budget in prop_oneof![Just(0), 0..16_000_000usize],
        inline in prop::bool::weighted(0.2),
    ) {
        block_on(async {
            let (rig, data, start) = (Rig::new(), noise(one.max(other)), one.min(other));
            let message = match inline {
                true => Message { body: data.clone(), ..Message::default() },
                false => rig.stored(&data).await,
            };
            let (options, budget) = (ReadOptions { chunk_size, ..options(start) }, Budget::new(budget));
            let mut reader = read(Some(&rig.bodies), &budget, &message, options).await.unwrap();
            assert_eq!(reader.size(), Some(data.len() as u64));
            let mut reached = start;
            while let Piece::Chunk { offset, data: chunk } = reader.next().await.unwrap() {
                assert!(chunk.len() <= 1 << 20 && (chunk_size == 0 || chunk.len() <= chunk_size));
                assert!(offset == reached as u64 && data[reached..].starts_with(&chunk));
                reached += chunk.len();
            }
            let end = Piece::End { size: reached as u64, crc32c: crc_fast::crc32_iscsi(&data) };
            assert_eq!((reached, reader.next().await.unwrap()), (data.len(), end));
        });
    }

    #[test]
    fn damage_is_reported_and_never_returned(
        size in BLOCK..40 * BLOCK,
        extension in prop::sample::select(&["data", "sums", "record"][..]),
        place: Index,
        cut: bool,
    ) {
        block_on(async {
            let (mut rig, data) = (Rig::new(), noise(size / BLOCK * BLOCK + 1));
            let message = rig.stored(&data).await;
            let mut content = fs::read(rig.file(&message, extension)).unwrap();
            let place = place.index(content.len());
            if cut { content.truncate(place) } else { content[place] ^= 1 }
            fs::write(rig.file(&message, extension), content).unwrap();
            rig.bodies = Bodies::new(rig.disk.clone(), Vec::new(), Budget::default());
            // Without read-ahead, every block's checksum is used.
            rig.budget = Budget::new(0);
            let mut received = Vec::new();
            let outcome = async { drain(&mut rig.reader(&message, 0).await?, &mut received).await };
            assert_eq!(reason(outcome.await), Reason::BodyLost);
            assert!(data.starts_with(&received));
        });
    }
}

#[tokio::test]
async fn resuming_reads_nothing_before_its_block() {
    let (rig, data) = (Rig::new(), noise(5 * BLOCK + 7));
    let message = rig.stored(&data).await;
    fs::write(rig.file(&message, "data"), [&[0; 4 * BLOCK], &data[4 * BLOCK..]].concat()).unwrap();
    let mut reader = rig.reader(&message, 4 * BLOCK + 9).await.unwrap();
    assert_eq!(drain(&mut reader, &mut Vec::new()).await.unwrap(), Extent::of(&data));
}

#[tokio::test]
async fn an_offset_past_the_end_is_told_the_size() {
    let (rig, data) = (Rig::new(), noise(10));
    for message in [rig.stored(&data).await, Message { body: data, ..Message::default() }] {
        let error = rig.reader(&message, 11).await.err().unwrap();
        assert_eq!(error.reason(), Reason::WrongOffset);
        assert_eq!(error.metadata(), [("size", "10".to_owned())]);
    }
}

#[tokio::test]
async fn only_its_own_store_can_call_a_body_lost() {
    let rig = Rig::new();
    let mut message = rig.stored(&noise(10)).await;
    let without_store = read(None, &rig.budget, &message, options(0)).await;
    assert_eq!(reason(without_store), Reason::StoreUnavailable);
    assert_eq!(reason(Rig::new().body_of(&message).await), Reason::StoreUnavailable);

    let manifest = Manifest::of(&message).unwrap();
    for foreign in [
        Manifest { version: 2, ..manifest.clone() },
        Manifest { body: format!("../bodies/{}", manifest.body), ..manifest.clone() },
        Manifest { body: format!("+{}", &manifest.body[1..]), ..manifest.clone() },
    ] {
        foreign.attach(&mut message);
        assert_eq!(reason(rig.body_of(&message).await), Reason::StoreUnavailable);
    }

    manifest.attach(&mut message);
    fs::remove_file(rig.file(&message, "data")).unwrap();
    assert_eq!(reason(rig.body_of(&message).await), Reason::BodyLost);
    fs::remove_dir_all(rig.dir.path()).unwrap();
    assert_eq!(reason(rig.body_of(&message).await), Reason::StoreUnavailable);
}

#[tokio::test]
async fn stalled_readers_share_the_budget_and_still_move() {
    let mut rig = Rig::new();
    rig.budget = Budget::new(8 << 20);
    let message = rig.stored(&noise(8 << 20)).await;
    let (mut stalled, mut sizes) = (Vec::new(), Vec::new());
    for _ in 0..20 {
        let mut reader = rig.reader(&message, 0).await.unwrap();
        let Piece::Chunk { data, .. } = reader.next().await.unwrap() else { panic!("no chunk") };
        sizes.push(data.len());
        stalled.push(reader);
    }
    assert_eq!((sizes[0], sizes[19]), (1 << 20, BLOCK));
    drop(stalled);
    assert_eq!(rig.budget.charge().allowance(), 2 << 20);
}

#[tokio::test]
async fn tokens_tell_bodies_apart_and_hide_their_ids() {
    let rig = Rig::new();
    let inline = |text: &'static str| Message { body: text.into(), ..Message::default() };
    let mut stored = rig.stored(&noise(5)).await;
    let tokens = [&stored, &rig.stored(&noise(5)).await, &inline("a"), &inline("b"), &inline("")];
    let tokens = tokens.map(token);
    assert_eq!(tokens.iter().collect::<std::collections::HashSet<_>>().len(), 5);
    assert_ne!(tokens[0], Manifest::of(&stored).unwrap().body);
    stored.id = "changed".into();
    assert_eq!((&token(&stored), &token(&inline("a"))), (&tokens[0], &tokens[2]));
}

#[tokio::test]
async fn a_directory_is_private_locked_and_keeps_its_identity() {
    let rig = Rig::new();
    let message = rig.stored(&noise(5)).await;
    let mode = |path: PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(rig.dir.path().join("bodies")), 0o700);
    assert_eq!(["data", "sums", "record"].map(|e| mode(rig.file(&message, e))), [0o600; 3]);

    let path = rig.dir.path().join("nested/store");
    let refusal = || Directory::open(&path).err().unwrap().to_string();
    let first = Directory::open(&path).unwrap();
    assert!(refusal().contains("in use"));
    let identity = first.id().to_owned();
    drop(first);
    assert_eq!(Directory::open(&path).unwrap().id(), identity);
    fs::write(path.join("identity"), format!("triggerd-bodies 2 {identity}")).unwrap();
    assert!(refusal().contains("format is unknown"));
    fs::remove_file(path.join("identity")).unwrap();
    assert!(refusal().contains("no identity"));
}
