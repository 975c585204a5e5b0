//! Replicated streams, whose deliveries can trail the status that ends their pull.

use std::net::TcpListener;

use triggerd::{
    backoff,
    message::Message,
    provider::{Settlement, remote::Settings},
};

use super::{super::broker::Broker, rig::*};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_replicated_queue_delivers_everything_in_order() {
    let broker = Broker::take("nats").await;
    let routes = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let routes = routes.map(|free| free.local_addr().unwrap());
    let (urls, mut servers) = (routes.map(|route| format!("nats://{route}")), Vec::new());
    for route in routes {
        let cluster = format!(r#"{{ name: c, listen: "{route}", routes: {urls:?} }}"#);
        let lines = format!("server_name: s{}\ncluster {cluster}", route.port());
        servers.push(server_with(&broker, &lines).await);
    }
    let url = format!("nats://{}?replicas=3", servers[0].1).parse().unwrap();
    let settings = Settings { lease: LONG_LEASE, ..Settings::new(url) };
    let (provider, queue) = (open(settings).unwrap(), queue());
    // Until the servers have found each other, refusals of any kind are possible.
    until(async || provider.subscribe(&queue).await.is_ok()).await;
    let taker = soon(backoff::persist(|| provider.subscribe(&queue), |_| {})).await.unwrap();

    let large = |number| Message { body: format!("{number:0>60000}").into(), ..message(number) };
    let messages = (0..200).map(message).chain((200..300).map(large)).collect();
    provider.send(&queue.destination, messages).await.unwrap();
    settle(&taker, &take(&taker, 50).await, Settlement::Release).await;
    let taken = take(&taker, 300).await;
    assert_eq!(numbers(&taken), Vec::from_iter(0..300));
    settle(&taker, &taken, Settlement::Acknowledge).await;
    until(async || provider.depth(&queue.destination).await.unwrap().unwrap().messages == 0).await;
}
