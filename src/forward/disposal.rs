//! What becomes of messages that expired or were refused.

use std::sync::Arc;

use super::{Agent, parcel::Parcel, send_only::divert, spool::Spool};
use crate::{
    error::{Reason, Result, quote},
    message::{
        Message,
        dead_letter::{self, Cause, Origin},
        time,
    },
    producer::body_frames,
    proto::{self, DeadLetterReason, FailurePolicy, send_stream_request::Open},
    telemetry,
};

/// Carries out the policy for the parcels, which stay in the log.
pub async fn dispose(
    agent: &Agent,
    spool: &Spool,
    parcels: Vec<Parcel>,
    cause: &Cause,
) -> Result<()> {
    let (settings, expired) = (agent.settings(), cause.reason == DeadLetterReason::Expired);
    let policy = if expired { settings.expiry_policy } else { settings.refusal_policy };
    let redirects = !matches!(policy, FailurePolicy::Log | FailurePolicy::Discard);
    let logged =
        parcels.iter().filter(|_| policy == FailurePolicy::Log || redirects && settings.logging);
    let trace_of = |parcel: &Parcel| telemetry::trace_id(&parcel.message).map(str::to_owned);
    let logged: Vec<_> =
        logged.map(|p| (quote(&p.message.id), quote(&p.label.destination), trace_of(p))).collect();
    if redirects {
        redirect(agent, spool, parcels, cause).await?;
    }
    let (agent, fate) = (&agent.name, if redirects { "redirected" } else { "dropped" });
    for (id, destination, trace_id) in logged {
        tracing::warn!(agent, %id, %destination, trace_id, cause = cause.error, "not forwarded; {fate}");
    }
    Ok(())
}

async fn redirect(agent: &Agent, spool: &Spool, parcels: Vec<Parcel>, cause: &Cause) -> Result<()> {
    let (local, queue) = (&agent.site.local, dead_letter::queue_of_agent(&agent.name));
    let mut letters = Vec::new();
    for parcel in parcels {
        let stored = parcel.is_large().then(|| parcel.message.clone());
        let mut parcel = parcel.into_proto();
        let cause = match stored {
            None => cause.clone(),
            Some(stored) => match copy_large(agent, spool, &parcel, stored, cause).await {
                Ok(()) => continue,
                Err(lost) if lost.reason() == Reason::BodyLost => {
                    Cause::new(DeadLetterReason::BodyLost, &lost.to_string())
                }
                Err(other) => return Err(other),
            },
        };
        let message = parcel.message.take().unwrap_or_default();
        letters.push(stamped(message, &parcel.destination, &cause));
    }
    if letters.is_empty() {
        return Ok(());
    }
    local.provider.send(&queue, letters).await
}

/// The error queue has a body store of its own.
async fn copy_large(
    agent: &Agent,
    spool: &Spool,
    parcel: &proto::Parcel,
    stored: Message,
    cause: &Cause,
) -> Result<()> {
    let site = &agent.site;
    let (broker, origin, cause) =
        (site.local.provider.clone(), parcel.destination.clone(), cause.clone());
    let stamping = divert(&site.local, move |queue, messages| {
        broker.send(queue, messages.into_iter().map(|m| stamped(m, &origin, &cause)).collect())
    });
    let destination = dead_letter::queue_of_agent(&agent.name).to_string();
    let open = Open { destination, message: parcel.message.clone(), ..Default::default() };
    let frames =
        body_frames(Some(Arc::clone(&spool.outgoing.bodies)), site.budget.clone(), stored, 0);
    site.producer.upload(&stamping, open, frames).await.map(drop)
}

fn stamped(mut message: Message, destination: &str, cause: &Cause) -> Message {
    let origin = destination.parse().ok().map(Origin::new);
    cause.stamp(&mut message, origin.as_ref(), time::now_millis());
    message
}
