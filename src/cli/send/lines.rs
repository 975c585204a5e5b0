//! Sends a message for each line, in batches that do not wait for each other.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{Args, input::Input, print_ids};
use crate::{
    cli::{
        client::{Client, Retry},
        failure::{Failure, Result, cut_short},
        terminal::note,
    },
    message::{MAX_SENT_BODY, Message},
    proto::PublishRequest,
};

const BATCH_WEIGHT: usize = 1 << 20;
const MAX_UNCONFIRMED_BATCHES: usize = 8;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub async fn send(client: &Client, args: &Args, input: Input) -> Result<()> {
    let mut publisher = Publisher {
        client,
        args,
        input,
        splitter: Splitter::default(),
        end: None,
        unconfirmed: VecDeque::new(),
        confirmed: 0,
        retry: client.retry(args.retry.retry_for),
    };
    let result = publisher.run().await;
    if result.is_err() {
        note(format_args!("lines confirmed before the error: {}", publisher.confirmed));
    }
    result
}

struct Publisher<'a> {
    client: &'a Client,
    args: &'a Args,
    input: Input,
    splitter: Splitter,
    /// How the input ended. An error waits until the lines before it are confirmed.
    end: Option<Result<()>>,
    unconfirmed: VecDeque<PublishRequest>,
    confirmed: usize,
    retry: Retry,
}

impl Publisher<'_> {
    async fn run(&mut self) -> Result<()> {
        loop {
            // A call opens only with something to send, so an idle pipe outlasts any outage.
            if self.unconfirmed.is_empty() && self.queue_batch().await.is_none() {
                return self.end.take().unwrap_or(Ok(()));
            }
            match self.publish().await {
                Err(failure) if failure.is_transient() && self.unconfirmed.is_empty() => {}
                Err(failure) => self.retry.after(failure).await?,
                Ok(()) => {}
            }
        }
    }

    /// One call, which begins with what earlier calls left unconfirmed.
    async fn publish(&mut self) -> Result<()> {
        // A failed send means that the call has ended, and its response says why.
        let (batches, outgoing) = mpsc::unbounded_channel();
        self.unconfirmed.iter().for_each(|batch| drop(batches.send(batch.clone())));
        let call = self.client.producer().publish(UnboundedReceiverStream::new(outgoing)).await;
        let mut responses = call?.into_inner();
        while self.end.is_none() || !self.unconfirmed.is_empty() {
            let has_room = self.end.is_none() && self.unconfirmed.len() < MAX_UNCONFIRMED_BATCHES;
            tokio::select! {
                response = responses.message() => {
                    let ids = response?.ok_or_else(cut_short)?.message_ids;
                    self.unconfirmed.pop_front();
                    self.confirmed += ids.len();
                    self.retry.progressed();
                    print_ids(self.args, &ids)?;
                }
                batch = self.queue_batch(), if has_room => drop(batch.map(|b| batches.send(b))),
            }
        }
        Ok(())
    }

    /// Batches the lines that are there, waiting only if there is none. Cancel-safe.
    async fn queue_batch(&mut self) -> Option<PublishRequest> {
        let (mut messages, mut weight) = (Vec::new(), 0);
        while self.end.is_none() && weight < BATCH_WEIGHT {
            match self.splitter.next_line() {
                Ok(Some(body)) => {
                    let message = Message { body, ..self.args.headers.message() };
                    weight += message.weight();
                    messages.push(message);
                }
                Ok(None) if !messages.is_empty() => break,
                Ok(None) if self.splitter.ended => self.end = Some(Ok(())),
                Ok(None) => match self.input.read().await {
                    Ok(bytes) => self.splitter.push(bytes.as_deref()),
                    Err(failure) => self.end = Some(Err(failure)),
                },
                Err(failure) => self.end = Some(Err(failure)),
            }
        }
        if messages.is_empty() {
            return None;
        }
        let connection = self.args.connection.clone();
        let destination = self.args.destination.to_string();
        self.unconfirmed.push_back(PublishRequest { connection, destination, messages });
        self.unconfirmed.back().cloned()
    }
}

#[derive(Default)]
struct Splitter {
    buffer: BytesMut,
    /// The bytes of `buffer` that are known to hold no newline.
    searched: usize,
    lines: u64,
    ended: bool,
}

impl Splitter {
    /// `None` is the end of the input.
    fn push(&mut self, bytes: Option<&[u8]>) {
        self.ended = bytes.is_none();
        self.buffer.extend_from_slice(bytes.unwrap_or_default());
    }

    /// The next complete line, without its LF or CRLF.
    fn next_line(&mut self) -> Result<Option<Bytes>> {
        let newline = memchr::memchr(b'\n', &self.buffer[self.searched..]);
        self.searched = newline.map_or(self.buffer.len(), |distance| self.searched + distance);
        let length = self.searched - usize::from(self.buffer[..self.searched].ends_with(b"\r"));
        if length > MAX_SENT_BODY {
            return Err(Failure::Local(format!(
                "line {} is longer than {MAX_SENT_BODY} bytes; send it without --lines",
                self.lines + 1
            )));
        }
        if newline.is_none() && (!self.ended || self.buffer.is_empty()) {
            return Ok(None);
        }
        let line = self.buffer.split_to(self.searched + usize::from(newline.is_some())).freeze();
        let marked = self.lines == 0 && line.starts_with(BYTE_ORDER_MARK);
        self.searched = 0;
        self.lines += 1;
        Ok(Some(line.slice(if marked { BYTE_ORDER_MARK.len() } else { 0 }..length)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn lines_do_not_depend_on_how_the_reads_fall(
            text in "((a|é|\ra| ){0,3}(\n|\r\n)){0,5}a?",
            mark in "\u{feff}?",
            piece in 1..8usize,
        ) {
            prop_assume!(!text.is_empty());
            let (mut splitter, mut lines) = (Splitter::default(), Vec::new());
            for bytes in (mark + &text).as_bytes().chunks(piece).map(Some).chain([None]) {
                splitter.push(bytes);
                while let Some(line) = splitter.next_line().unwrap() {
                    lines.push(line);
                }
            }
            prop_assert_eq!(lines, text.lines().collect::<Vec<_>>());
        }
    }
}
