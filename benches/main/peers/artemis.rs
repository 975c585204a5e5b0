//! An Artemis queue, through fe2o3-amqp.

use anyhow::{Context, Result, ensure};
use fe2o3_amqp::{
    Connection, Receiver, Sender, Session,
    connection::ConnectionHandle,
    link::{CreditMode, delivery::DeliveryInfo},
    session::SessionHandle,
    types::{
        messaging::{Data, Header, Message, Properties, Source, Target},
        primitives::Symbol,
    },
};
use tokio::net::TcpStream;
use url::Url;

use super::{Client, Queue, pipeline};
use crate::{
    measure::Latencies,
    messages::{BATCH, Ids, Tally, body, message_id},
    process::patiently,
};

pub struct Artemis {
    queue: Queue,
    sender: Sender,
    session: SessionHandle<()>,
    _connection: ConnectionHandle<()>,
}

impl Client for Artemis {
    async fn open(url: &Url, queue: Queue) -> Result<Self> {
        // The library would leave Nagle's algorithm on.
        let socket = TcpStream::connect(&*url.socket_addrs(|| None)?).await?;
        socket.set_nodelay(true)?;
        let mut connection = Connection::builder()
            .container_id(&queue.name)
            .sasl_profile((url.username(), url.password().unwrap_or_default()))
            .open_with_stream(socket)
            .await?;
        let mut session = Session::begin(&mut connection).await?;
        let target = Target::builder().address(&queue.name).capabilities(anycast()).build();
        let sender = Sender::builder().name("sender").target(target).attach(&mut session).await?;
        Ok(Self { queue, sender, session, _connection: connection })
    }

    async fn send(&mut self, ids: Ids) -> Result<Latencies> {
        pipeline(ids, self.queue.window, async |id| {
            let properties = || Properties::builder().message_id(message_id(id)).build();
            let message = Message::builder()
                .header(Header { durable: true, ..Default::default() })
                .properties(self.queue.with_ids.then(properties))
                .data(Vec::from(body(id)))
                .build();
            let outcome = self.sender.send_batchable(message).await?;
            Ok(async move {
                ensure!(outcome.await?.is_accepted(), "message {id} was refused");
                Ok(())
            })
        })
        .await
    }

    async fn receive(&mut self, ids: Ids) -> Result<Latencies> {
        let mut receiver = Receiver::builder()
            .name("receiver")
            .source(Source::builder().address(&self.queue.name).capabilities(anycast()).build())
            .credit_mode(CreditMode::Auto(self.queue.window))
            .auto_accept(false)
            .attach(&mut self.session)
            .await?;
        let (mut tally, mut held) = (Tally::new(ids, self.queue.window), Vec::new());
        while tally.missing() > 0 {
            let delivery = patiently(receiver.recv::<Data>()).await;
            let delivery = delivery.with_context(|| tally.progress())?;
            tally.tick(&delivery.body().0)?;
            held.push(DeliveryInfo::from(delivery));
            if tally.missing().is_multiple_of(BATCH) {
                receiver.accept_all(held.drain(..)).await?;
            }
        }
        // Acknowledgements have no answer, but this one follows them.
        patiently(receiver.close()).await?;
        tally.finish()
    }
}

/// Without it, Artemis would make a topic.
fn anycast() -> Vec<Symbol> {
    vec!["queue".into()]
}
