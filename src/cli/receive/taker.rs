//! Takes deliveries from a consumer, and keeps their leases alive until they are settled.

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};

use super::Args;
use crate::{
    cli::{
        client::Client,
        download::{Download, Position},
        failure::{Failure, Result, cut_short},
        terminal::note,
    },
    error::Reason,
    proto::{
        AckMode, Consumer, CreateConsumerRequest, DeleteConsumerRequest, Delivery,
        ExtendLeaseRequest, GetConsumerRequest, Prefetch, ReceiveRequest, ReceiveStreamRequest,
        ReleaseRequest, receive_stream_request::Source,
    },
};

/// Short, so that what a killed command held comes back soon.
const LEASE: Duration = Duration::from_secs(30);

/// A delivery in hand.
pub struct Taken {
    pub delivery: Delivery,
    /// The call that brought it, if it came as a stream.
    pub download: Option<Download>,
}

pub struct Taker<'a> {
    client: &'a Client,
    args: &'a Args,
    /// `None` until the first call, and after the server has lost it.
    consumer: Option<Consumer>,
    /// The ack ids that are not settled yet.
    held: Arc<Mutex<Vec<String>>>,
    lease: watch::Sender<Duration>,
}

impl<'a> Taker<'a> {
    pub fn new(client: &'a Client, args: &'a Args) -> Self {
        Self {
            client,
            args,
            consumer: None,
            held: Arc::default(),
            lease: watch::Sender::new(LEASE),
        }
    }

    /// Extends the leases of all that is held, however long the output stalls.
    pub fn keep_leases(&self) -> impl Future<Output = Infallible> + use<> {
        let (mut consumers, held) = (self.client.consumers(), self.held.clone());
        let mut lease = self.lease.subscribe();
        async move {
            loop {
                let pause = *lease.borrow_and_update() / 3;
                tokio::select! {
                    () = sleep(pause) => {}
                    Ok(()) = lease.changed() => continue,
                }
                let ack_ids = held.lock().clone();
                if !ack_ids.is_empty() {
                    // A lost lease shows when the delivery is settled.
                    let _ =
                        consumers.extend_lease(ExtendLeaseRequest { ack_ids, lease: None }).await;
                }
            }
        }
    }

    pub fn consumer_name(&self) -> &str {
        self.consumer.as_ref().map_or("", |consumer| &consumer.name)
    }

    /// Takes over the consumer and the delivery of a run that was killed.
    pub fn adopt(&mut self, consumer: String, ack_id: String) {
        if self.args.consumer.is_none() {
            self.consumer = Some(Consumer { name: consumer, ..Consumer::default() });
        }
        self.held.lock().push(ack_id);
    }

    /// Up to `limit` deliveries, or none if `wait` passes. A consumer that acknowledges on
    /// delivery gives one, as a stream from `resume`: only a stream waits to be closed.
    pub async fn take(
        &mut self,
        limit: u32,
        wait: Duration,
        resume: Option<&Position>,
    ) -> Result<Vec<Taken>> {
        let had_consumer = self.consumer.is_some();
        let taken = match self.try_take(limit, wait, resume).await {
            Err(failure) if had_consumer && failure.is(Reason::NotFound) => {
                self.consumer = None;
                let on_topic = self.args.destination.as_ref().is_some_and(|d| d.is_topic());
                if on_topic && self.args.durable.is_none() {
                    note(
                        "subscribing again; without --durable, messages sent meanwhile are missed",
                    );
                }
                self.try_take(limit, wait, resume).await?
            }
            taken => taken?,
        };
        self.held.lock().extend(taken.iter().map(|taken| taken.delivery.ack_id.clone()));
        Ok(taken)
    }

    async fn try_take(
        &mut self,
        max_messages: u32,
        wait: Duration,
        resume: Option<&Position>,
    ) -> Result<Vec<Taken>> {
        let consumer = match self.consumer.take() {
            Some(consumer) => consumer,
            None => self.find_or_create().await?,
        };
        let mode = consumer.ack_mode();
        let consumer = self.consumer.insert(consumer).name.clone();
        let timeout = wait.try_into().ok();
        if matches!(mode, AckMode::Auto | AckMode::DupsOk) {
            let request = self.stream_request(Source::Consumer(consumer), resume);
            let download = Download::open(self.client, ReceiveStreamRequest { timeout, ..request });
            return Ok(Vec::from_iter(download.await?.map(|download| Taken {
                delivery: Delivery { body_omitted: true, ..download.delivery.clone() },
                download: Some(download),
            })));
        }
        let request = ReceiveRequest { consumer, max_messages, timeout, ack_ids: Vec::new() };
        let deliveries = self.client.consumers().receive(request).await?.into_inner().deliveries;
        Ok(deliveries.into_iter().map(|delivery| Taken { delivery, download: None }).collect())
    }

    async fn find_or_create(&self) -> Result<Consumer> {
        let (args, mut consumers) = (self.args, self.client.consumers());
        if let Some(name) = args.consumer.clone() {
            let consumer = consumers.get_consumer(GetConsumerRequest { name }).await?.into_inner();
            let lease = consumer.lease.and_then(|lease| Duration::try_from(lease).ok());
            self.lease.send_replace(lease.filter(|lease| !lease.is_zero()).unwrap_or(LEASE));
            return Ok(consumer);
        }
        let none_ahead = Prefetch { count: Some(1), threshold: Some(0), max_bytes: None };
        let consumer = Consumer {
            connection: args.connection.clone(),
            destination: args.destination.iter().map(ToString::to_string).collect(),
            selector: args.selector.clone().unwrap_or_default(),
            durable_subscription: args.durable.clone().unwrap_or_default(),
            prefetch: (args.wanted() == 1).then_some(none_ahead),
            lease: LEASE.try_into().ok(),
            ..Consumer::default()
        };
        let request = CreateConsumerRequest { consumer: Some(consumer), validate_only: false };
        Ok(consumers.create_consumer(request).await?.into_inner())
    }

    /// Streams the body of a delivery in hand.
    pub async fn download(&self, ack_id: &str, resume: Option<&Position>) -> Result<Download> {
        let request = self.stream_request(Source::AckId(ack_id.to_owned()), resume);
        Download::open(self.client, request).await?.ok_or_else(cut_short)
    }

    fn stream_request(&self, source: Source, resume: Option<&Position>) -> ReceiveStreamRequest {
        ReceiveStreamRequest {
            source: Some(source),
            read_timeout: self.args.read_timeout.try_into().ok(),
            resume: resume.map(Position::resume_point),
            ..ReceiveStreamRequest::default()
        }
    }

    /// Forgets every delivery but these.
    pub fn hold_only<'i>(&self, ack_ids: impl Iterator<Item = &'i String>) {
        *self.held.lock() = ack_ids.cloned().collect();
    }

    /// Gives back all that is held. What cannot be given back returns when its lease ends.
    pub async fn release_all(&self) {
        let ack_ids = std::mem::take(&mut *self.held.lock());
        if !ack_ids.is_empty() {
            let _ = self.client.consumers().release(ReleaseRequest { ack_ids }).await;
        }
    }

    pub async fn leave(self) {
        match (&self.args.consumer, &self.consumer) {
            (None, Some(Consumer { name, .. })) => {
                let request = DeleteConsumerRequest { name: name.clone(), discard_backlog: false };
                let deleted = self.client.consumers().delete_consumer(request).await;
                if let Err(failure) = deleted.map_err(Failure::from)
                    && !failure.is(Reason::NotFound)
                {
                    note(format_args!("consumer {name} is left to end by itself: {failure}"));
                }
            }
            _ => self.release_all().await,
        }
    }
}
