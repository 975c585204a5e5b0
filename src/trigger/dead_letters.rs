//! A trigger's dead letters: listing, reading, purging and replaying them.

use std::{sync::Arc, time::Duration};

use super::{Triggers, handle::Handle, record::Record};
use crate::{
    body::{self, BodyReader, ReadOptions},
    error::{Error, Reason, Result, quote},
    message::{
        Destination, MAX_FRAME_WEIGHT, Message,
        dead_letter::{self, reason_name},
        time,
    },
    proto::{DeadLetter, DeadLetterReason},
    provider::{Backlog, Credit, sift},
    receiver::stream::DEFAULT_READ_TIMEOUT,
    selector::Selector,
};

const MAX_IDS: usize = 100;

/// Which dead letters a request means.
pub struct Choice {
    pub trigger: String,
    pub reason: i32,
    pub message_ids: Vec<String>,
}

/// Holds replayed dead letters until their trigger, and no other, takes them.
pub fn replay_queue(trigger: &str) -> Destination {
    Destination::queue(&format!("replay.trigger.{trigger}"))
}

impl Triggers {
    /// A page of dead letters, and the token of the next.
    pub async fn list_dead_letters(
        &self,
        choice: &Choice,
        token: &str,
        count: usize,
    ) -> Result<(Vec<DeadLetter>, Option<String>)> {
        let (handle, backlog) = self.choose(choice, None)?;
        let credit = Credit { count, bytes: MAX_FRAME_WEIGHT / 2 };
        let page = handle.plan().connection.browse(&backlog, token, credit).await?;
        Ok((
            page.messages.into_iter().map(|browsed| describe(browsed.message)).collect(),
            page.next,
        ))
    }

    pub async fn read_dead_letter(
        &self,
        trigger: String,
        id: &str,
        offset: u64,
    ) -> Result<(DeadLetter, BodyReader)> {
        if id.is_empty() {
            return Err(Error::invalid("message_id", "give the dead letter's id"));
        }
        let message_ids = vec![id.to_owned()];
        let (handle, backlog) = self.choose(&Choice { trigger, reason: 0, message_ids }, None)?;
        let connection = handle.plan().connection.clone();
        let mut page = connection.browse(&backlog, "", Credit { count: 1, bytes: 1 }).await?;
        let message = page.messages.pop().map(|browsed| browsed.message).ok_or_else(|| {
            let message = format!("the trigger has no dead letter {}; list them first", quote(id));
            Reason::NotFound.because(message).at("message_id")
        })?;
        let options = ReadOptions { offset, chunk_size: 0, read_timeout: DEFAULT_READ_TIMEOUT };
        let reader =
            body::read(connection.bodies.as_ref(), &self.context.budget, &message, options).await?;
        Ok((describe(message), reader))
    }

    pub async fn purge_dead_letters(&self, choice: &Choice) -> Result<u64> {
        let (handle, backlog) = self.choose(choice, None)?;
        handle.plan().connection.purge(&backlog).await
    }

    /// Not cancel-safe. A crash can leave a message in both queues, never in neither.
    pub async fn replay_dead_letters(&self, choice: &Choice) -> Result<u64> {
        // Those that die again during the replay stay dead.
        let began = time::now_millis();
        let (handle, backlog) = self.choose(choice, Some(began))?;
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mark_replaying = |record: &mut Record| {
            record.replays = true;
            Ok(())
        };
        handle.change(None, mark_replaying).await?;
        let plan = handle.plan();
        let (connection, to) = (&plan.connection, &replay_queue(&plan.name));
        let forward = |messages: Vec<Message>| async move {
            let _holds: Vec<_> = messages.iter().filter_map(|m| connection.hold_body(m)).collect();
            connection.provider.send(to, messages).await
        };
        sift::take_all(&*connection.provider, &backlog, forward).await
    }

    fn choose(&self, choice: &Choice, dead_by: Option<i64>) -> Result<(Arc<Handle>, Backlog)> {
        let handle = self.handle(&choice.trigger).map_err(|error| error.at("trigger"))?;
        let reason = DeadLetterReason::try_from(choice.reason)
            .map_err(|_| Error::invalid("reason", "give a known reason, or none"))?;
        if choice.message_ids.len() > MAX_IDS {
            return Err(Reason::LimitExceeded
                .because(format!("give at most {MAX_IDS}"))
                .at("message_ids"));
        }
        let mut conditions = Vec::new();
        if reason != DeadLetterReason::Unspecified {
            conditions.push(format!("{} = '{}'", dead_letter::REASON, reason_name(reason)));
        }
        if !choice.message_ids.is_empty() {
            let ids: Vec<_> = choice.message_ids.iter().map(|id| Selector::literal(id)).collect();
            conditions.push(format!("JMSMessageID IN ({})", ids.join(", ")));
        }
        conditions.extend(dead_by.map(|time| format!("{} <= {time}", dead_letter::TIME)));
        let selector = Selector::parse(&conditions.join(" AND "))?;
        let destination = dead_letter::queue_of_trigger(&choice.trigger);
        Ok((handle, Backlog { destination, durable: None, selector }))
    }
}

fn describe(mut message: Message) -> DeadLetter {
    let letter = dead_letter::unstamp(&mut message);
    let headers = message.into_delivery(&Destination::queue(""), true);
    DeadLetter { message: headers.message, body_size: headers.body_size, ..letter }
}
