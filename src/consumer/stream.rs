//! Lending a message as a stream, and closing it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::Instant;

use super::{
    Consumer,
    instance::{Books, Call},
    ledger::{Fate, Lent, Streaming},
    settle::Act,
};
use crate::{
    body,
    error::{Error, Reason, Result},
    message::{Message, dead_letter::Cause},
    proto::{AckMode, DeadLetterReason},
    receiver::{
        Ask, DEFAULT_LEASE, Held, stale,
        stream::{Loan, Reading, StreamLease},
    },
};

/// How long a message whose stream broke stays first in line before it is released.
const RESUME_WINDOW: Duration = Duration::from_secs(5);

/// One call's hold on a delivery.
struct Claim {
    consumer: Arc<Consumer>,
    number: u64,
    call: u64,
    /// The call took the message itself, so nobody else may know of the delivery.
    took_it: bool,
    ended: bool,
    _call: Call,
}

impl Consumer {
    /// Lends the message that `reading` resumes, if a call holds it, or else the next one.
    /// Cancel-safe.
    pub async fn stream_next(
        self: &Arc<Self>,
        reading: &Reading,
        timeout: Option<Duration>,
    ) -> Result<Option<Loan>> {
        self.check_streamable(reading)?;
        if let Some(loan) = self.take_over(reading) {
            return Ok(Some(loan));
        }
        let lend = || {
            let ask = Ask { count: 1, bytes: 0, keep: true };
            let Some(held) = self.with_books(|books| self.take(books, ask))?.pop() else {
                return Ok(None);
            };
            let message = &held.message;
            if reading.resume_only && reading.resumes(&message.id, &body::token(message)).is_none()
            {
                self.receiver.requeue(held);
                self.receiver.options().taker.notify_one();
                // Ends the wait, which would only meet the same message again.
                return Ok(Some(None));
            }
            drop(self.receiver.count_delivery(&[held.ticket]));
            Ok(self.lend_stream(held).map(Some))
        };
        Ok(self.wait_to_lend(1, timeout, lend).await?.flatten())
    }

    /// Lends as a stream a delivery that the caller holds. Cancel-safe.
    pub async fn stream_held(self: &Arc<Self>, number: u64) -> Result<Loan> {
        let found = self.with_books(|books| {
            let lent = books.ledger.lent.get_mut(number)?;
            Some((lent.ticket, lent.message.clone()))
        });
        let message = match found.ok_or_else(stale)? {
            (_, Some(message)) => *message,
            (ticket, None) => self.receiver.reread(ticket).await?,
        };
        self.claim(number, message, false).ok_or_else(stale)
    }

    /// Acknowledges a streamed message, and tells whether a dead letter was kept.
    pub async fn close_stream(&self, number: u64, discard: bool) -> Result<bool> {
        let unread = self
            .with_books(|books| books.ledger.lent.get_mut(number).is_some_and(|lent| lent.unread));
        if discard || !unread {
            return self.act_on(number, &Act::Acknowledge).await.map(|()| false);
        }
        let cause =
            Cause::new(DeadLetterReason::ClosedEarly, "its stream was closed before the end");
        self.act_on(number, &Act::Reject(cause)).await?;
        self.with_books(|books| books.ledger.handle_acknowledged(number));
        Ok(true)
    }

    fn check_streamable(&self, reading: &Reading) -> Result<()> {
        let refuse = |message: &str| Err(Reason::Unsupported.because(message).at("consumer"));
        if self.ack_mode == AckMode::DupsOk {
            refuse("a DUPS_OK consumer cannot stream; use one in AUTO or CLIENT mode")
        } else if self.receiver.options().connection.transacted {
            refuse("a consumer on a transacted connection cannot stream; use another connection")
        } else if reading.resume.as_ref().is_some_and(|r| r.message_id.is_empty() && r.offset > 0) {
            Err(Error::invalid("resume.message_id", "name the message that the offset is for"))
        } else if reading.resume_only
            && reading.resume.as_ref().is_none_or(|resume| resume.message_id.is_empty())
        {
            Err(Error::invalid("resume.message_id", "name the message that `resume_only` is for"))
        } else {
            self.check_open()
        }
    }

    /// Takes the resumed message from the call that has it, which may be dead without knowing.
    fn take_over(self: &Arc<Self>, reading: &Reading) -> Option<Loan> {
        reading.resume.as_ref().filter(|resume| !resume.message_id.is_empty())?;
        let held = self.with_books(|books| {
            let resumed = |lent: &Lent| {
                let stream = lent.stream.as_ref().filter(|_| lent.message.is_some());
                stream.is_some_and(|s| reading.resumes(&s.message_id, &s.token).is_some())
            };
            let number =
                books.ledger.lent.iter().filter(|(_, lent)| resumed(lent)).map(|(n, _)| n).min()?;
            let Fate::Held(lent) = books.ledger.end(number, false) else { return None };
            let Lent { ticket, delivery_count, message, .. } = lent;
            Some(Held { ticket, delivery_count, message: *message? })
        })?;
        self.lend_stream(held)
    }

    fn lend_stream(self: &Arc<Self>, held: Held) -> Option<Loan> {
        let Held { ticket, message, delivery_count } = held;
        let kept = Some(Box::new(message.clone()));
        let lent = Lent {
            ticket,
            delivery_count,
            message: kept,
            listener: None,
            unread: true,
            stream: None,
        };
        let number = self.with_books(|books| {
            let number = books.ledger.number();
            books.ledger.lent.insert(number, streaming_until(books), lent);
            number
        });
        self.claim(number, message, true)
    }

    fn claim(self: &Arc<Self>, number: u64, message: Message, took_it: bool) -> Option<Loan> {
        let (message_id, token) = (message.id.clone(), body::token(&message));
        let (call, delivery_count) = self.with_books(|books| {
            books.ledger.set_broken(number, false);
            let until = streaming_until(books);
            let lent = books.ledger.lent.renew(number, until)?;
            let call = lent.stream.as_ref().map_or(0, |stream| stream.call + 1);
            lent.stream = Some(Box::new(Streaming { call, message_id, token }));
            Some((call, lent.delivery_count))
        })?;
        let claim = Claim {
            consumer: self.clone(),
            number,
            call,
            took_it,
            ended: false,
            _call: self.begin_call(),
        };
        Some(Loan {
            message,
            connection: self.receiver.options().connection.clone(),
            destination: self.destination().clone(),
            ack_id: self.lender.ack_id(number),
            delivery_count,
            lease: Box::new(claim),
        })
    }
}

/// Buffers hide a slow reader's progress for a long time, so a short lease must not cut it off.
fn streaming_until(books: &Books) -> Instant {
    Instant::now() + books.lease.max(DEFAULT_LEASE)
}

impl Claim {
    /// Moves the lease's end and has `change` work on the books, if the delivery is still this call's.
    fn renew(
        &self,
        until: impl Fn(&Books) -> Instant,
        change: impl FnOnce(&mut Books),
    ) -> Result<()> {
        let outcome = self.consumer.with_books(|books| {
            let stream = books.ledger.lent.get_mut(self.number)?.stream.as_ref()?;
            if stream.call == self.call {
                let until = until(books);
                books.ledger.lent.renew(self.number, until);
                change(books);
                return Some(());
            }
            None
        });
        outcome.ok_or_else(|| {
            let status = self.consumer.receiver.status();
            match (self.consumer.check_open(), status.connected) {
                (Err(closed), _) => closed,
                (_, false) => Reason::BrokerUnavailable
                    .because(format!("{}; the message was rolled back", status.cause)),
                _ => Reason::Superseded.because(
                    "another call took over, settled or released this delivery, or its lease ended",
                ),
            }
        })
    }
}

#[async_trait]
impl StreamLease for Claim {
    fn progress(&mut self) -> Result<()> {
        self.renew(streaming_until, |_| ())
    }

    async fn end(&mut self, failure: Option<&Error>, close: bool) -> Result<()> {
        let act = match failure.map(|error| (error.reason(), error)) {
            None => close.then_some(Act::Acknowledge),
            Some((Reason::ReadTimeout, _)) => None,
            Some((Reason::UploadAborted, _)) => Some(Act::Acknowledge),
            Some((Reason::BodyLost, error)) => {
                Some(Act::Reject(Cause::new(DeadLetterReason::BodyLost, &error.to_string())))
            }
            // The message stays, as after a broken call.
            Some(_) => return Ok(()),
        };
        self.ended = true;
        let number = self.number;
        self.renew(
            |books| Instant::now() + books.lease,
            |books| {
                if let Some(lent) = books.ledger.lent.get_mut(number) {
                    lent.unread &= failure.is_some();
                }
            },
        )?;
        match act {
            Some(act) => self.consumer.act_on(number, &act).await,
            None => Ok(()),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.ended {
            return;
        }
        let (took_it, number) = (self.took_it, self.number);
        let hold =
            |books: &Books| if took_it { books.lease.min(RESUME_WINDOW) } else { books.lease };
        let renewed = self.renew(
            |books| Instant::now() + hold(books),
            |books| books.ledger.set_broken(number, took_it),
        );
        if renewed.is_ok() && took_it {
            self.consumer.receiver.options().taker.notify_one();
        }
    }
}
