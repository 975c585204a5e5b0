//! Listing, reading, purging and replaying the messages in a dead-letter queue.

use std::{sync::Arc, time::Duration};

use crate::{
    access::Caller,
    body::{self, BodyReader, ReadOptions},
    connection::Connection,
    context::Context,
    error::{Error, Reason, Result, quote},
    message::{
        Destination, MAX_FRAME_WEIGHT, Message,
        dead_letter::{self, Origin, reason_name},
        time,
    },
    producer::body_frames,
    proto::{DeadLetter, DeadLetterReason, send_stream_request::Open},
    provider::{Backlog, Credit, sift},
    receiver::stream::DEFAULT_READ_TIMEOUT,
    selector::Selector,
};

const MAX_IDS: usize = 100;

pub struct DeadLetters {
    pub connection: Arc<Connection>,
    pub queue: Destination,
}

/// Which of a queue's dead letters a request means.
pub struct Choice {
    pub reason: i32,
    pub message_ids: Vec<String>,
}

/// Where dead letters are sent again.
pub struct Way {
    pub connection: Arc<Connection>,
    /// Each one's origin if absent.
    pub destination: Option<Destination>,
}

impl DeadLetters {
    /// A page of dead letters, and the token of the next.
    pub async fn list(
        &self,
        choice: &Choice,
        token: &str,
        count: usize,
    ) -> Result<(Vec<DeadLetter>, Option<String>)> {
        let credit = Credit { count, bytes: MAX_FRAME_WEIGHT / 2 };
        let page = self.connection.browse(&self.choose(choice, None)?, token, credit).await?;
        let letters = page.messages.into_iter().map(|browsed| describe(browsed.message));
        Ok((letters.collect(), page.next))
    }

    pub async fn read(
        &self,
        context: &Context,
        id: &str,
        offset: u64,
    ) -> Result<(DeadLetter, BodyReader)> {
        if id.is_empty() {
            return Err(Error::invalid("message_id", "give the dead letter's id"));
        }
        let backlog = self.choose(&Choice { reason: 0, message_ids: vec![id.to_owned()] }, None)?;
        let mut page = self.connection.browse(&backlog, "", Credit { count: 1, bytes: 1 }).await?;
        let message = page.messages.pop().map(|browsed| browsed.message).ok_or_else(|| {
            let message = format!("there is no dead letter {}; list them first", quote(id));
            Reason::NotFound.because(message).at("message_id")
        })?;
        let options = ReadOptions { offset, chunk_size: 0, read_timeout: DEFAULT_READ_TIMEOUT };
        let bodies = self.connection.bodies.as_ref();
        let reader = body::read(bodies, &context.budget, &message, options).await?;
        Ok((describe(message), reader))
    }

    pub async fn purge(&self, choice: &Choice) -> Result<u64> {
        self.connection.purge(&self.choose(choice, None)?).await
    }

    /// The chosen dead letters as of now, so that those that die again during a replay stay dead.
    pub async fn choose_for_replay(&self, choice: &Choice) -> Result<Backlog> {
        let backlog = self.choose(choice, Some(time::now_millis()))?;
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(backlog)
    }

    /// Sends dead letters as `caller` would send them, and then removes them. Not cancel-safe. A
    /// failure can leave a message in both places, never in neither.
    pub async fn send_again(
        &self,
        context: &Context,
        caller: &Caller,
        choice: &Choice,
        way: &Way,
    ) -> Result<u64> {
        way.connection.check_takes_sends().map_err(|error| error.at("destination_connection"))?;
        let backlog = self.choose_for_replay(choice).await?;
        let send = |letters| self.send_batch(context, caller, way, letters);
        let sent = sift::take_all(&*self.connection.provider, &backlog, send).await;
        self.connection.bodies.iter().for_each(|bodies| bodies.sweep_soon());
        sent
    }

    async fn send_batch(
        &self,
        context: &Context,
        caller: &Caller,
        way: &Way,
        letters: Vec<Message>,
    ) -> Result<()> {
        let mut addressed = Vec::new();
        for letter in letters {
            let to = way.destination_of(&letter)?;
            caller.check_messages(&way.connection.name, to.as_str(), [&letter])?;
            addressed.push((to, letter));
        }
        let is_small = |letter: &Message| !letter.needs_stream();
        for run in addressed.chunk_by(|a, b| a.0 == b.0 && is_small(&a.1) && is_small(&b.1)) {
            let (to, first) = &run[0];
            let connection = way.connection.way_to(to);
            if is_small(first) {
                let messages = run.iter().map(|(_, letter)| revived(letter)).collect();
                context.producer.send(connection, to, messages).await?.await?;
            } else {
                let message = Some(Message { body: Default::default(), ..revived(first) });
                let open = Open { destination: to.to_string(), message, ..Default::default() };
                let (bodies, budget) = (self.connection.bodies.clone(), context.budget.clone());
                let frames = body_frames(bodies, budget, first.clone(), 0);
                context.producer.upload(connection, open, frames).await?;
            }
        }
        Ok(())
    }

    fn choose(&self, choice: &Choice, dead_by: Option<i64>) -> Result<Backlog> {
        let reason = DeadLetterReason::try_from(choice.reason)
            .map_err(|_| Error::invalid("reason", "give a known reason, or none"))?;
        if choice.message_ids.len() > MAX_IDS {
            let message = format!("give at most {MAX_IDS}");
            return Err(Reason::LimitExceeded.because(message).at("message_ids"));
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
        Ok(Backlog { destination: self.queue.clone(), durable: None, selector })
    }
}

impl Way {
    fn destination_of(&self, letter: &Message) -> Result<Destination> {
        let origin = Origin::of(letter).map(|origin| origin.destination);
        let fault = match (self.destination.clone(), origin) {
            (Some(given), _) => return Ok(given),
            (None, Some(origin)) if !origin.is_topic() => return Ok(origin),
            (None, Some(topic)) => {
                format!("came from {topic}, where every subscriber would get it again")
            }
            (None, None) => "does not say where it came from".to_owned(),
        };
        let message = format!("{} {fault}; name the destination to send it to", quote(&letter.id));
        Err(Reason::WrongState.because(message).at("destination"))
    }
}

fn revived(letter: &Message) -> Message {
    let mut message = Message { delivery_time: None, ..letter.clone() };
    message.remove_reserved();
    message
}

fn describe(mut message: Message) -> DeadLetter {
    let letter = dead_letter::unstamp(&mut message);
    let headers = message.into_delivery(&Destination::queue(""), true);
    DeadLetter { message: headers.message, body_size: headers.body_size, ..letter }
}
