//! The functions that come from the `cel` crate, and regular expressions.

use std::sync::{Arc, LazyLock};

use cel::{
    Env,
    common::{
        types::{
            CelBool, CelBytes, CelDouble, CelDuration, CelInt, CelString, CelTimestamp, CelUInt,
        },
        value::CowVal,
    },
};
use regex::{Regex, RegexBuilder};

use super::value::{Outcome, Stop, Type, Value};

static ENVIRONMENT: LazyLock<Env> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    // It fails only on a name that is taken, and then compiling reports the function as unknown.
    let _ = environment.add_extension(cel::extensions::strings);
    environment
});

/// What a function gives, if filters may call it. These take scalars, at a cost in step with their
/// size; `replace` and its like could multiply a body.
fn result_of(name: &str) -> Option<Type> {
    match name {
        "charAt" | "lowerAscii" | "substring" | "trim" | "upperAscii" => Some(Type::String),
        "timestamp" => Some(Type::Timestamp),
        "duration" => Some(Type::Duration),
        part_of_time if part_of_time.starts_with("get") => Some(Type::Int),
        conversion => Type::named(conversion),
    }
}

#[derive(Debug)]
pub struct Function {
    name: String,
    is_method: bool,
    pub result: Type,
}

impl Function {
    /// `arguments` counts a method's receiver.
    pub fn find(name: &str, is_method: bool, arguments: usize) -> Option<Self> {
        let result = result_of(name)?;
        let exists = ENVIRONMENT.function(name)?.overloads().any(|overload| {
            overload.is_member_function() == is_method && overload.arg_types().len() == arguments
        });
        exists.then(|| Self { name: name.into(), is_method, result })
    }

    pub fn call(&self, arguments: &[Value]) -> Outcome<'static> {
        let arguments: Vec<_> = arguments.iter().map(to_cel).collect::<Outcome<_>>()?;
        let overloads = ENVIRONMENT.function(&self.name).ok_or(Stop::Undefined)?;
        let function =
            overloads.find_overload(self.is_method, &arguments).ok_or(Stop::Undefined)?;
        let result = function(arguments).and_then(|result| result.as_ref().try_into());
        from_cel(result.map_err(|_| Stop::Undefined)?)
    }
}

fn to_cel<'a>(value: &'a Value) -> Outcome<'static, CowVal<'a, 'a>> {
    Ok(match value {
        Value::Bool(truth) => CowVal::owned(CelBool::from(*truth)),
        Value::Int(n) => CowVal::owned(CelInt::from(*n)),
        Value::Uint(n) => CowVal::owned(CelUInt::from(*n)),
        Value::Double(n) => CowVal::owned(CelDouble::from(*n)),
        Value::String(text) => CowVal::owned(CelString::from(&**text)),
        Value::Bytes(bytes) => CowVal::owned(CelBytes::from(&**bytes)),
        Value::Timestamp(time) => CowVal::owned(CelTimestamp::from(*time)),
        Value::Duration(length) => CowVal::owned(CelDuration::from(*length)),
        _ => return Err(Stop::Undefined),
    })
}

fn from_cel(value: cel::Value) -> Outcome<'static> {
    Ok(match value {
        cel::Value::Bool(truth) => Value::Bool(truth),
        cel::Value::Int(n) => Value::Int(n),
        cel::Value::UInt(n) => Value::Uint(n),
        cel::Value::Float(n) => Value::Double(n),
        cel::Value::String(text) => Value::String(Arc::unwrap_or_clone(text).into()),
        cel::Value::Bytes(bytes) => Value::Bytes(Arc::unwrap_or_clone(bytes).into()),
        cel::Value::Timestamp(time) => Value::Timestamp(time),
        cel::Value::Duration(length) => Value::Duration(length),
        _ => return Err(Stop::Undefined),
    })
}

/// Compiles a pattern into at most `bytes` of memory.
pub fn regex(pattern: &str, bytes: usize) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).size_limit(bytes).dfa_size_limit(bytes).nest_limit(32).build()
}
