//! Which dead letters a request means, and where its replay sends them.

use super::Api;
use crate::{
    access::{Caller, Right, Thing},
    dead_letters::{Choice, DeadLetters, Way},
    error::{Error, Result},
    message::{Destination, dead_letter},
    proto::{DeadLetterQueue, ReplayDeadLettersRequest},
};

impl Api {
    /// The trigger's dead letters or the queue's, if `caller` has `rights` over them.
    pub(super) fn dead_letters(
        &self,
        caller: &Caller,
        rights: &[Right],
        trigger: &str,
        queue: Option<&DeadLetterQueue>,
    ) -> Result<DeadLetters> {
        let check = |thing: Thing| rights.iter().try_for_each(|&right| caller.check(right, thing));
        let Some(DeadLetterQueue { connection, name }) = queue else {
            let found =
                check(Thing::Trigger(trigger)).and_then(|()| self.triggers.dead_letters(trigger));
            return found.map_err(|error| error.at("trigger"));
        };
        if !trigger.is_empty() {
            return Err(Error::invalid("queue", "give a trigger or a queue, not both"));
        }
        let queue: Destination = name.parse().map_err(|error: Error| error.at("queue.name"))?;
        check(Thing::Destination(connection, &queue)).map_err(|error| error.at("queue"))?;
        if !dead_letter::is_dead_letter_queue(&queue) {
            let message = "give a dead-letter queue, such as dead.consumer.NAME or dead.queue.NAME";
            return Err(Error::invalid("queue.name", message));
        }
        let connection = self.context.connections.get(connection).map_err(|e| e.at("queue"))?;
        Ok(DeadLetters { connection: connection.clone(), queue })
    }

    /// Not cancel-safe.
    pub(super) async fn replay(
        &self,
        caller: &Caller,
        letters: DeadLetters,
        request: ReplayDeadLettersRequest,
    ) -> Result<u64> {
        let ReplayDeadLettersRequest { destination, destination_connection, .. } = &request;
        let choice = Choice { reason: request.reason, message_ids: request.message_ids.clone() };
        if request.queue.is_none() && destination.is_empty() && destination_connection.is_empty() {
            return self.triggers.replay_dead_letters(&request.trigger, &choice).await;
        }
        let connection = match &**destination_connection {
            "" => dead_letter::agent_of(&letters.queue).unwrap_or(&letters.connection.name),
            given => given,
        };
        // The error for an unknown connection names all the others.
        let allowed = caller.check(Right::Send, Thing::PartOf(connection));
        allowed.map_err(|error| error.at("destination_connection"))?;
        let connection = self.context.connections.get(connection)?.clone();
        let destination = (!destination.is_empty()).then(|| Destination::parse_field(destination));
        let destination = destination.transpose()?;
        if destination.as_ref().is_some_and(dead_letter::is_dead_letter_queue) {
            return Err(Error::invalid("destination", "this is a dead-letter queue; name another"));
        }
        letters.send_again(&self.context, caller, &choice, &Way { connection, destination }).await
    }
}

/// What the log of administrative changes calls them.
pub fn subject(trigger: &str, letters: &DeadLetters) -> Option<String> {
    Some(if trigger.is_empty() { letters.queue.to_string() } else { trigger.to_owned() })
}
