//! Finding a trigger's dead letters, and replaying them to it alone.

use super::{Triggers, record::Record};
pub use crate::message::dead_letter::replay_queue;
use crate::{
    dead_letters::{Choice, DeadLetters},
    error::Result,
    message::{Message, dead_letter},
    provider::sift,
};

impl Triggers {
    pub fn dead_letters(&self, name: &str) -> Result<DeadLetters> {
        let connection = self.handle(name)?.plan().connection.clone();
        Ok(DeadLetters { connection, queue: dead_letter::queue_of_trigger(name) })
    }

    /// Not cancel-safe. A crash can leave a message in both queues, never in neither.
    pub async fn replay_dead_letters(&self, name: &str, choice: &Choice) -> Result<u64> {
        let (handle, letters) = (self.handle(name)?, self.dead_letters(name)?);
        let backlog = letters.choose_for_replay(choice).await?;
        let mark_replaying = |record: &mut Record| {
            record.replays = true;
            Ok(())
        };
        handle.change(None, mark_replaying).await?;
        let (connection, to) = (&letters.connection, &replay_queue(name));
        let forward = |messages: Vec<Message>| async move {
            let _holds: Vec<_> = messages.iter().filter_map(|m| connection.hold_body(m)).collect();
            connection.provider.send(to, messages).await
        };
        sift::take_all(&*connection.provider, &backlog, forward).await
    }
}
