//! The broker's end of a link.

use fe2o3_amqp::types::{
    messaging::{Modified, Outcome, Source, Target, TargetArchetype, TerminusExpiryPolicy},
    primitives::{Array, Symbol, Value},
};
use serde_amqp::{described::Described, descriptor::Descriptor};

use super::{
    address::{Address, Kind},
    wire::{Channel, Inbound},
};
use crate::error::{Reason, Result};

const SELECTOR_NAME: &str = "jms-selector";
const SELECTOR_CODE: u64 = 0x0000_468C_0000_0004;

pub fn target(to: &Address) -> TargetArchetype {
    let (address, capabilities) = (Some(to.text.clone()), capabilities(to.kind));
    TargetArchetype::Target(Target { address, capabilities, ..Target::default() })
}

pub fn source(from: Address, selector: Option<String>) -> Source {
    let filter = selector.map(|selector| {
        let descriptor = Descriptor::Code(SELECTOR_CODE);
        let filter = Value::Described(Box::new(Described { descriptor, value: selector.into() }));
        [(Symbol::from(SELECTOR_NAME), filter)].into_iter().collect()
    });
    // What we hold when the link breaks may have been seen.
    let failed = Modified {
        delivery_failed: Some(true),
        undeliverable_here: None,
        message_annotations: None,
    };
    Source {
        address: Some(from.text),
        capabilities: capabilities(from.kind),
        default_outcome: Some(Outcome::Modified(failed)),
        filter,
        ..Source::default()
    }
}

/// A queue that the broker names, and removes with the link.
pub fn temporary() -> Source {
    Source {
        dynamic: true,
        expiry_policy: TerminusExpiryPolicy::LinkDetach,
        capabilities: Some(Array(vec!["temporary-queue".into()])),
        ..Source::default()
    }
}

/// Attaches to a source, unless the broker would ignore its selector.
pub async fn attach(
    channel: &Channel,
    source: Source,
    largest: usize,
) -> Result<(Inbound, Source)> {
    let selects = source.filter.is_some();
    let (link, applied) = channel.inbound(source, largest).await?;
    if selects && applied.filter.as_ref().is_none_or(|filters| filters.is_empty()) {
        return Err(Reason::Unsupported.because("the broker applies no selectors").at("selector"));
    }
    Ok((link, applied))
}

fn capabilities(kind: Kind) -> Option<Array<Symbol>> {
    match kind {
        Kind::Queue => Some(Array(vec!["queue".into()])),
        Kind::Topic => Some(Array(vec!["topic".into()])),
        Kind::Temporary => None,
    }
}
