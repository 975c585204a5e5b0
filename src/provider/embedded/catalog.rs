//! Durable subscriptions, a small file each, so that removing one needs no free space.
//!
//! After the preamble a file holds its checksummed definition twice, since a whole backlog hangs
//! on it.

use std::io;

use prost::Message as _;

use super::{
    files::Files,
    record::{self, PREAMBLE},
    state::Subscriber,
};
use crate::{message::Destination, selector::Selector};

const SUFFIX: &str = ".subscription";
/// Adopts the backlog of a subscription whose definition cannot be read.
const ORPHANAGE: &str = "damaged";

#[derive(prost::Message)]
struct Definition {
    #[prost(string, tag = "1")]
    topic: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    selector: String,
}

pub fn file_name(id: u64) -> String {
    format!("{id}{SUFFIX}")
}

pub fn parse_name(file: &str) -> Option<u64> {
    file.strip_suffix(SUFFIX)?.parse().ok().filter(|&id| file_name(id) == file)
}

/// The caller syncs the directory.
pub fn save(files: &Files, topic: &Destination, subscriber: &Subscriber) -> io::Result<()> {
    let definition = Definition {
        topic: topic.name().to_owned(),
        name: subscriber.durable.clone().unwrap_or_default(),
        selector: subscriber.selector.as_ref().map_or("", Selector::text).to_owned(),
    };
    let copy = record::with_checksum(definition.encode_to_vec());
    let name = file_name(subscriber.backlog);
    files.publish(&name, |file| file.write(&[&copy, &copy], PREAMBLE as u64)).map(drop)
}

pub fn load(files: &Files, id: u64) -> io::Result<(Destination, Subscriber)> {
    let name = file_name(id);
    let bytes = files.disk.open(&name)?.read_all()?;
    let copies = bytes.get(PREAMBLE..).unwrap_or_default();
    let (first, second) = copies.split_at(copies.len() / 2);
    let found = [first, second].into_iter().find_map(|copy| {
        let definition = Definition::decode(record::checked(copy)?).ok()?;
        let selector = Selector::parse(&definition.selector).ok()?;
        Some((definition.topic, definition.name, selector)).filter(|found| !found.0.is_empty())
    });
    let intact = found.is_some() && first == second;
    let (topic, durable, selector) = found.unwrap_or_else(|| {
        tracing::error!(
            "a durable subscription lost its definition; its messages wait in subscription {id} \
             of topic://{ORPHANAGE}"
        );
        (ORPHANAGE.to_owned(), id.to_string(), None)
    });
    let topic = Destination::topic(&topic);
    let subscriber = Subscriber { backlog: id, durable: Some(durable), selector };
    if !intact {
        files.set_aside(&name, 0, &bytes);
        files.with_reserve(|| save(files, &topic, &subscriber))?;
    }
    Ok((topic, subscriber))
}
