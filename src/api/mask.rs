//! Applying an update's field mask.

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, ReflectMessage, Value};
use prost_types::FieldMask;

use crate::{
    error::{Error, Reason, Result, quote},
    proto,
};

/// `base` with the fields of `patch` that `mask` names: with no paths those that are set, and for
/// `*` all. `name` is the type's name in the API.
pub fn apply<T: prost::Message + Default + Clone>(
    name: &str,
    base: &T,
    patch: &T,
    mask: Option<&FieldMask>,
) -> Result<T> {
    let paths = mask.map_or(&[][..], |mask| &mask.paths);
    if paths == ["*"] {
        return Ok(patch.clone());
    }
    let internal = |cause: &dyn ToString| Reason::Internal.because(cause.to_string());
    let descriptor = proto::descriptor(name).ok_or_else(|| internal(&name))?;
    let reflect = |message: &T| {
        DynamicMessage::decode(descriptor.clone(), &message.encode_to_vec()[..])
            .map_err(|e| internal(&e))
    };
    let (mut result, patch) = (reflect(base)?, reflect(patch)?);
    if paths.is_empty() {
        merge(&mut result, &patch);
    }
    for path in paths {
        copy(&mut result, &patch, path).ok_or_else(|| {
            let message = format!("{} is not a field of {name} that can be set alone", quote(path));
            Error::invalid("update_mask", message)
        })?;
    }
    result.transcode_to().map_err(|e| internal(&e))
}

/// Whether a field is a group of settings, rather than a value such as a list or a duration.
fn is_group(field: &FieldDescriptor) -> bool {
    let own = matches!(field.kind(), Kind::Message(inner) if inner.package_name() == "triggerd.v1");
    own && !field.is_list() && !field.is_map()
}

fn merge(result: &mut DynamicMessage, patch: &DynamicMessage) {
    for (field, value) in patch.fields() {
        match (result.get_field_mut(&field), value) {
            (Value::Message(inner), Value::Message(patch)) if is_group(&field) => {
                merge(inner, patch)
            }
            (target, _) => target.clone_from(value),
        }
    }
}

fn copy(result: &mut DynamicMessage, patch: &DynamicMessage, path: &str) -> Option<()> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let descriptor = patch.descriptor();
    let field =
        descriptor.get_field_by_name(name).or_else(|| descriptor.get_field_by_json_name(name))?;
    match rest {
        Some(_) if !is_group(&field) => return None,
        Some(rest) => {
            let inner = result.get_field_mut(&field).as_message_mut()?;
            copy(inner, patch.get_field(&field).as_message()?, rest)?;
        }
        None if patch.has_field(&field) => {
            result.set_field(&field, patch.get_field(&field).into_owned())
        }
        None => result.clear_field(&field),
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use prost_types::Duration;

    use super::*;
    use crate::proto::{Retry, Trigger};

    fn trigger(batch_size: u32, max_retries: u32, delay: Duration) -> Trigger {
        let retry = Some(Retry { max_retries, delay: Some(delay), ..Default::default() });
        Trigger { batch_size, retry, ..Default::default() }
    }

    const LONG: Duration = Duration { seconds: 5, nanos: 0 };
    const SHORT: Duration = Duration { seconds: 0, nanos: 7 };

    fn applied(paths: &[&str]) -> Result<Trigger> {
        let mask = FieldMask { paths: paths.iter().map(|path| path.to_string()).collect() };
        apply("Trigger", &trigger(9, 3, LONG), &trigger(0, 0, SHORT), Some(&mask))
    }

    #[test]
    fn without_paths_only_what_is_set_changes() {
        assert_eq!(applied(&[]).unwrap(), trigger(9, 3, SHORT));
    }

    #[test]
    fn a_path_also_clears() {
        assert_eq!(applied(&["batch_size", "retry.max_retries"]).unwrap(), trigger(0, 0, LONG));
        assert_eq!(applied(&["*"]).unwrap(), trigger(0, 0, SHORT));
    }

    #[test]
    fn unknown_and_partial_paths_are_refused() {
        for path in ["batch", "retry.nope", "sources.destination", "retry.delay.seconds", ""] {
            assert_eq!(applied(&[path]).unwrap_err().field(), Some("update_mask"), "{path}");
        }
    }
}
