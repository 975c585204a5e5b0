//! Routing filters in CEL.

use std::collections::HashMap;

use crate::{
    error::{Reason, Result},
    message::{DEFAULT_PRIORITY, Destination, Message, Value},
};

#[derive(Debug)]
pub struct Filter(cel::Program);

/// A message as filters see it.
pub struct Subject<'a> {
    message: &'a Message,
    destination: &'a Destination,
}

impl<'a> Subject<'a> {
    pub fn new(message: &'a Message, destination: &'a Destination) -> Self {
        Self { message, destination }
    }
}

impl Filter {
    /// Blank text gives no filter.
    pub fn compile(text: &str) -> Result<Option<Self>> {
        if text.trim().is_empty() {
            return Ok(None);
        }
        let program = cel::Program::compile(text)
            .map_err(|e| Reason::InvalidFilter.because(e.to_string()))?;
        Ok(Some(Self(program)))
    }

    /// Whether the message matches, or why that cannot be told.
    pub fn holds(&self, subject: &Subject) -> Result<bool, String> {
        let message = subject.message;
        let mut context = cel::Context::default();
        let properties = message.properties.iter().filter_map(|(name, value)| {
            let value: cel::Value = match value.kind.clone()? {
                Value::StringValue(v) => v.into(),
                Value::BoolValue(v) => v.into(),
                Value::IntValue(v) | Value::ByteValue(v) | Value::ShortValue(v) => {
                    i64::from(v).into()
                }
                Value::LongValue(v) => v.into(),
                Value::DoubleValue(v) => v.into(),
                Value::FloatValue(v) => f64::from(v).into(),
                Value::BytesValue(v) => v.to_vec().into(),
            };
            Some((name.clone(), value))
        });
        context.add_variable_from_value("properties", properties.collect::<HashMap<_, _>>());
        context.add_variable_from_value("id", message.id.clone());
        context.add_variable_from_value("destination", subject.destination.as_str());
        context.add_variable_from_value(
            "priority",
            i64::from(message.priority.unwrap_or(DEFAULT_PRIORITY)),
        );
        if self.0.references().has_variable("body") {
            let text = str::from_utf8(&message.body).map_err(|_| "the body is not UTF-8")?;
            let body = serde_json::from_str(text).unwrap_or_else(|_| serde_json::Value::from(text));
            context.add_variable("body", body).map_err(|e| e.to_string())?;
        }
        Ok(self.0.execute(&context) == Ok(true.into()))
    }
}
