//! How messages follow each other in a stream of bytes: bare, as lines or as JSON lines.

use std::mem;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};

use super::{
    document,
    failure::{Context, Result},
    terminal::written,
};
use crate::{message::MAX_INLINE_BODY, proto::Delivery};

const BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Framing {
    /// Write a newline after each body
    #[arg(long, conflicts_with = "json")]
    pub lines: bool,
    /// Write each message as a line of JSON, with its headers and properties
    #[arg(long)]
    pub json: bool,
}

/// Writes messages, each as `begin`, any number of `write`s and `end`. Nothing is cancel-safe.
pub struct Framer<W> {
    framing: Framing,
    output: BufWriter<W>,
    /// In JSON: the object up to its body, while the body may still turn out to be short text.
    opening: Option<String>,
    /// In JSON: the bytes not yet encoded.
    pending: Vec<u8>,
    shows_ack_ids: bool,
}

impl<W: AsyncWrite + Unpin> Framer<W> {
    pub fn new(framing: Framing, output: W) -> Self {
        let output = BufWriter::with_capacity(BUFFER_BYTES, output);
        Self { framing, output, opening: None, pending: Vec::new(), shows_ack_ids: false }
    }

    /// For deliveries that this command leaves unsettled.
    pub fn with_ack_ids(self) -> Self {
        Self { shows_ack_ids: true, ..self }
    }

    pub fn begin(&mut self, delivery: &Delivery) -> Result<()> {
        if self.framing.json {
            let mut opening = headers_json(delivery)?;
            opening.pop();
            if self.shows_ack_ids && !delivery.ack_id.is_empty() {
                opening += &format!(",\"ack_id\":{}", serde_json::Value::from(&*delivery.ack_id));
            }
            self.opening = Some(opening);
        }
        Ok(())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.framing.json {
            return self.put(bytes).await;
        }
        self.pending.extend_from_slice(bytes);
        if self.opening.is_none() || self.pending.len() > MAX_INLINE_BODY {
            // Base64 pads anything but a multiple of three bytes.
            self.put_base64(self.pending.len() / 3 * 3).await?;
        }
        Ok(())
    }

    pub async fn end(&mut self) -> Result<()> {
        if !self.framing.json {
            return if self.framing.lines { self.put(b"\n").await } else { Ok(()) };
        }
        if let (Some(opening), Ok(text)) = (&self.opening, str::from_utf8(&self.pending)) {
            let body = serde_json::to_string(text).context("write JSON")?;
            let line = format!("{opening},\"body\":{body}}}\n");
            self.pending.clear();
            return self.put(line.as_bytes()).await;
        }
        self.put_base64(self.pending.len()).await?;
        self.put(b"\"}\n").await
    }

    /// Writes a delivery whose body is inline.
    pub async fn write_whole(&mut self, delivery: &Delivery) -> Result<()> {
        self.begin(delivery)?;
        self.write(delivery.message.as_ref().map_or(&[], |message| &message.body)).await?;
        self.end().await
    }

    pub async fn flush(&mut self) -> Result<()> {
        written(self.output.flush().await)
    }

    pub fn output(&mut self) -> &mut W {
        self.output.get_mut()
    }

    async fn put_base64(&mut self, length: usize) -> Result<()> {
        let opening = self.opening.take().map(|opening| opening + ",\"body_base64\":\"");
        let mut text = opening.unwrap_or_default();
        let rest = self.pending.split_off(length);
        BASE64_STANDARD.encode_string(mem::replace(&mut self.pending, rest), &mut text);
        self.put(text.as_bytes()).await
    }

    async fn put(&mut self, bytes: &[u8]) -> Result<()> {
        written(self.output.write_all(bytes).await)
    }
}

/// A JSON object of all that a delivery says, but for its body and what only the command can use.
pub fn headers_json(delivery: &Delivery) -> Result<String> {
    let mut shown = Delivery { ack_id: String::new(), body_omitted: false, ..delivery.clone() };
    shown.message.get_or_insert_default().body = Bytes::new();
    document::brief_json("Delivery", &shown)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn as_json(body: &[u8], piece: usize) -> serde_json::Value {
        let mut framer = Framer::new(Framing { json: true, lines: false }, Vec::new());
        framer.begin(&Delivery::default()).unwrap();
        for bytes in body.chunks(piece) {
            framer.write(bytes).await.unwrap();
        }
        framer.end().await.unwrap();
        framer.flush().await.unwrap();
        serde_json::from_slice(framer.output()).unwrap()
    }

    #[tokio::test]
    async fn text_stays_text_though_a_chunk_splits_a_character() {
        assert_eq!(as_json("é\n\"".as_bytes(), 1).await["body"], "é\n\"");
    }

    #[tokio::test]
    async fn binary_and_large_bodies_become_base64() {
        for body in [vec![0xff, 0], vec![b'a'; MAX_INLINE_BODY + 2_000_003]] {
            let json = as_json(&body, 1_000_000).await;
            assert!(BASE64_STANDARD.decode(json["body_base64"].as_str().unwrap()).unwrap() == body);
        }
    }
}
