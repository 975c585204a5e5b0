//! Showing messages that stay where they are.

use super::{
    document::brief_json,
    failure::Result,
    format::{Format, time},
    framing::{Framer, Framing},
    terminal::{print, table},
};
use crate::{error::clip, proto::Delivery};

/// How much of a body stands in a table.
const BODY_BYTES: usize = 60;
const HEADING: [&str; 7] = ["ACK ID", "ID", "SENT", "TYPE", "DELIVERY", "BYTES", "BODY"];

/// Prints batch after batch under one heading.
pub struct Printer {
    format: Format,
    has_begun: bool,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, has_begun: false }
    }

    pub async fn print(&mut self, deliveries: &[Delivery]) -> Result<()> {
        if self.format == Format::Json {
            for delivery in deliveries {
                print(json(delivery).await?)?;
            }
            return Ok(());
        }
        let first = usize::from(deliveries.iter().all(|delivery| delivery.ack_id.is_empty()));
        let rows = deliveries.iter().map(|delivery| cells(delivery).split_off(first));
        let table = table(&HEADING[first..], rows);
        let heading_lines = usize::from(std::mem::replace(&mut self.has_begun, true));
        print(table.split_inclusive('\n').skip(heading_lines).collect::<String>())
    }
}

/// As `receive --json` prints it, with the ack id and `body_omitted` where there are those.
async fn json(delivery: &Delivery) -> Result<Vec<u8>> {
    if delivery.body_omitted {
        return Ok((brief_json("Delivery", delivery)? + "\n").into_bytes());
    }
    let mut framer = Framer::new(Framing { json: true, lines: false }, Vec::new()).with_ack_ids();
    framer.write_whole(delivery).await?;
    framer.flush().await?;
    Ok(std::mem::take(framer.output()))
}

fn cells(delivery: &Delivery) -> Vec<String> {
    let message = delivery.message.clone().unwrap_or_default();
    let body = match str::from_utf8(&message.body) {
        _ if delivery.body_omitted => "(large)".to_owned(),
        Ok(text) if text.len() > BODY_BYTES => format!("{}…", clip(text, BODY_BYTES)),
        Ok(text) => text.to_owned(),
        Err(_) => "(binary)".to_owned(),
    };
    vec![
        delivery.ack_id.clone(),
        message.id,
        time(message.send_time),
        message.r#type,
        delivery.delivery_count.to_string(),
        delivery.body_size.to_string(),
        body,
    ]
}
