//! RabbitMQ as a second broker.

use fe2o3_amqp::types::messaging::Message as NativeMessage;
use triggerd::{
    error::Reason,
    message::{Destination, Message, random_token},
    provider::{Settlement, SubscriptionSpec, remote::Settings},
};

use super::{super::broker::Broker, connecting::complaint, open, rig::*};
use crate::harness::with_text;

async fn rabbitmq() -> Rig {
    let broker = Broker::take("rabbitmq").await;
    let url = format!("{}?dialect=rabbitmq", broker.env("AMQP_URL"));
    let provider = open(Settings::new(url.parse().unwrap())).unwrap();
    Rig { provider, native: Native::connect(broker.env("AMQP_URL")).await, broker }
}

async fn declare(broker: &Broker, kind: &str) -> SubscriptionSpec {
    let name = format!("größe/{}", random_token());
    let queue = format!(
        r#"rabbit_misc:r(<<"/">>, queue, <<"gr", 246/utf8, 223/utf8, "e/{}">>)"#,
        &name[8..]
    );
    let arguments = format!(r#"[{{<<"x-queue-type">>, longstr, <<"{kind}">>}}]"#);
    let call =
        format!(r#"rabbit_amqqueue:declare({queue}, true, false, {arguments}, none, <<"test">>)."#);
    broker.ctl(&["eval", &call]).await;
    spec(Destination::queue(&name))
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn existing_queues_carry_messages_and_a_redelivery_shows() {
    let rig = rabbitmq().await;
    for kind in ["quorum", "classic"] {
        let queue = declare(&rig.broker, kind).await;
        let mut sent: Vec<_> = (0..1500).map(|n| with_text(named(n), "colour", "grün")).collect();
        sent[0].reply_to = "answers".into();
        sent[1].body = vec![1; 1 << 20].into();
        rig.send(&queue, sent.clone()).await;
        let subscription = rig.subscribe(&queue).await;
        for count in 1..=3 {
            let taken = take(&*subscription, 1).await;
            assert_eq!((&taken[0].message, taken[0].delivery_count), (&sent[0], count), "{kind}");
            settle(&*subscription, &taken, Settlement::Release).await;
        }
        subscription.close().await;
        assert!(rig.drain(&queue).await == sent, "{kind}");
        assert_eq!(rig.drain(&queue).await, []);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_responder_can_answer_a_request() {
    let (mut rig, reply) = (rabbitmq().await, spec(Destination::reply()));
    let requests = declare(&rig.broker, "classic").await;
    let waiting = rig.subscribe(&reply).await;
    rig.send(&requests, [Message { reply_to: reply.destination.to_string(), ..named("m") }]).await;
    let address = format!("/queues/gr%C3%B6%C3%9Fe%2F{}", &name(&requests)[8..]);
    let reply_to = rig.native.receive(&address).await.properties.unwrap().reply_to.unwrap();
    rig.native.send(&reply_to, NativeMessage::builder().value("answer").build()).await;
    assert_eq!(take(&*waiting, 1).await[0].message.body, "answer");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_rabbitmq_lacks_is_refused_with_the_reason() {
    let rig = rabbitmq().await;
    let advice = complaint(rig.broker.settings("AMQP_URL")).await;
    assert!(advice.contains("?dialect=rabbitmq"), "{advice}");
    for (spec, reason) in [(queue(), Reason::NotFound), (topic(), Reason::Unsupported)] {
        assert_eq!(rig.try_send(&spec, [named("m")]).await.unwrap_err().reason(), reason);
        assert_eq!(rig.provider.subscribe(&spec).await.err().unwrap().reason(), reason);
    }
    let refusal = rig.provider.depth(&queue().destination).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::Unsupported);
    let can = rig.provider.capabilities();
    assert!(!(can.selectors || can.priorities || can.delays || can.transactions));
}
