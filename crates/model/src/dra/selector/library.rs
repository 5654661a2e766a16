//! CEL as Kubernetes has it for selectors: the variable `device`, quantities and versions.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use cel::common::traits::{Container, Indexer, Iterable, Sizer};
use cel::common::types::{CelMap, CelMapKey, MAP_TYPE, Type};
use cel::common::value::{CowVal, Val};
use cel::extensions::{Bindings, Lists, Sets, Strings, TwoVarComprehensions};
use cel::extractors::{Arguments, This};
use cel::objects::Opaque;
use cel::{Context, DeclarationError, Env, ExecutionError, Program, RuntimeOptions, Value};
use regex_lite::RegexBuilder;
use semver::{BuildMetadata, Version};

use super::cost::{self, ITERATIONS_MAX, RANGE_MAX};
use crate::dra::device::{Attribute, Device};
use crate::quantity::Quantity;

const MICROS: i128 = 1_000_000;

type Outcome<T> = Result<T, ExecutionError>;

pub struct Interpreter {
    env: Arc<Env>,
    context: Context<'static, 'static>,
}

impl Default for Interpreter {
    fn default() -> Self {
        Self::new().expect("no function is declared twice")
    }
}

impl Interpreter {
    fn new() -> Result<Self, DeclarationError> {
        let mut env = Env::stdlib();
        env.add_library(Bindings::default())?;
        env.add_library(Strings::default())?;
        env.add_library(Lists::default().with_max_range_size(RANGE_MAX as usize))?;
        env.add_library(Sets::default())?;
        env.add_library(TwoVarComprehensions::default())?;
        env.set_options(RuntimeOptions::default().with_max_iterations(ITERATIONS_MAX));
        let env = Arc::new(env);
        let mut context = Context::with_env(env.clone());
        context.add_function("matches", matches)?;
        add_comparisons(&mut context)?;
        add_quantities(&mut context)?;
        add_versions(&mut context)?;
        Ok(Self { env, context })
    }

    pub fn compile(&self, expression: &str) -> Result<Program, String> {
        self.env.compile(expression).map_err(|errors| {
            errors.errors.first().map_or_else(String::new, |error| {
                if error.msg.contains("ecursion") {
                    return cost::TOO_DEEP.to_owned();
                }
                format!("is not CEL, at line {} column {}: {}", error.pos.0, error.pos.1, error.msg)
            })
        })
    }

    pub fn evaluate(&self, program: &Program, device: &Device) -> Result<bool, String> {
        let mut scope = self.context.new_inner_scope();
        scope.add_variable_as_val("device", variable(device).map_err(|error| error.to_string())?);
        match program.execute(&scope).map_err(|error| error.to_string())? {
            Value::Bool(result) => Ok(result),
            _ => Err("the result is not true or false".to_owned()),
        }
    }
}

fn variable(device: &Device) -> Outcome<Box<dyn Val>> {
    let attributes = device.attributes.iter().map(|(name, attribute)| {
        let value = match attribute {
            Attribute::Int(number) => Value::Int(*number),
            Attribute::Bool(flag) => Value::Bool(*flag),
            Attribute::String(text) => text.as_str().into(),
            Attribute::Version(text) => opaque(version(text, false)?),
        };
        Ok((name.as_str(), value))
    });
    let capacities = device.capacity.iter();
    let capacities =
        capacities.map(|(name, it)| Ok((name.as_str(), opaque(CelQuantity(it.value)))));
    let fields: [(&str, Box<dyn Val>); 4] = [
        ("driver", Value::from(device.id.driver()).try_into()?),
        ("allowMultipleAllocations", Value::Bool(device.is_shareable).try_into()?),
        ("attributes", Box::new(ByDomain::new(device, attributes)?)),
        ("capacity", Box::new(ByDomain::new(device, capacities)?)),
    ];
    let fields = fields.map(|(name, value)| (CelMapKey::from(name), value));
    Ok(Box::new(CelMap::from(HashMap::from(fields))))
}

/// A map of maps, in which an unknown domain is an empty map.
#[derive(Clone, Debug)]
struct ByDomain(Box<dyn Val>);

impl ByDomain {
    fn new<'a>(
        device: &'a Device,
        named: impl Iterator<Item = Outcome<(&'a str, Value)>>,
    ) -> Outcome<Self> {
        let mut domains = HashMap::<&str, HashMap<&str, Value>>::new();
        for entry in named {
            let (name, value) = entry?;
            let (domain, name) = device.id.qualify(name);
            domains.entry(domain).or_default().insert(name, value);
        }
        Ok(Self(Value::from(domains).try_into()?))
    }
}

impl Val for ByDomain {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        self.0.as_container()
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        self.0.as_iterable()
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        self.0.as_sizer()
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(self.clone())
    }
}

impl Indexer for ByDomain {
    fn get<'b, 'v>(&'b self, domain: &dyn Val) -> Outcome<CowVal<'b, 'v>>
    where
        Self: 'v,
    {
        match self.0.as_indexer().map(|known| known.get(domain)) {
            None | Some(Err(ExecutionError::NoSuchKey(_))) => Ok(CowVal::owned(CelMap::default())),
            Some(found) => found,
        }
    }

    fn steal<'v>(self: Box<Self>, domain: &dyn Val) -> Outcome<Box<dyn Val + 'v>>
    where
        Self: 'v,
    {
        self.get(domain).map(CowVal::into_owned)
    }
}

/// In millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct CelQuantity(i128);

impl Opaque for CelQuantity {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

/// Without build metadata, which takes no part in comparisons.
#[derive(Clone, Debug, PartialEq, Eq)]
struct CelVersion(Version);

impl Opaque for CelVersion {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Semver"
    }
}

fn opaque(value: impl Opaque) -> Value {
    Value::Opaque(Arc::new(value))
}

fn downcast<T: Opaque + Clone>(value: &Value) -> Option<T> {
    match value {
        Value::Opaque(opaque) => opaque.downcast_ref().cloned(),
        _ => None,
    }
}

/// The compiled pattern's size is tied to its length, from which its cost is estimated.
fn matches(This(text): This<Arc<String>>, pattern: Arc<String>) -> Outcome<bool> {
    let regex = RegexBuilder::new(&pattern).size_limit(4096 + 128 * pattern.len()).build();
    let regex = regex.map_err(|error| ExecutionError::function_error("matches", error))?;
    Ok(regex.is_match(&text))
}

fn add_comparisons(context: &mut Context) -> Result<(), DeclarationError> {
    type Answer = fn(Ordering) -> Value;
    let comparisons: [(&str, Answer); 3] = [
        ("compareTo", |order| Value::Int(order as i64)),
        ("isLessThan", |order| Value::Bool(order.is_lt())),
        ("isGreaterThan", |order| Value::Bool(order.is_gt())),
    ];
    for (name, answer) in comparisons {
        context.add_function(name, move |This(this): This<Value>, other: Value| {
            let quantities = downcast::<CelQuantity>(&this).zip(downcast::<CelQuantity>(&other));
            let versions = downcast::<CelVersion>(&this).zip(downcast::<CelVersion>(&other));
            let order = quantities.map(|(a, b)| a.0.cmp(&b.0));
            let order = order.or(versions.map(|(a, b)| a.0.cmp(&b.0)));
            let error =
                || ExecutionError::function_error(name, "needs two quantities or two versions");
            order.map(answer).ok_or_else(error)
        })?;
    }
    Ok(())
}

fn quantity(text: &str) -> Outcome<CelQuantity> {
    let (sign, unsigned) = text.strip_prefix('-').map_or((1, text), |unsigned| (-1, unsigned));
    match unsigned.parse::<Quantity>() {
        Ok(quantity) => Ok(CelQuantity(sign * quantity.micros())),
        Err(error) => Err(ExecutionError::function_error("quantity", format!("{text:?} {error}"))),
    }
}

fn integer(micros: i128) -> Option<i64> {
    i64::try_from(micros / MICROS).ok().filter(|_| micros % MICROS == 0)
}

fn add_quantities(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function("quantity", |text: Arc<String>| quantity(&text).map(opaque))?;
    context.add_function("isQuantity", |text: Arc<String>| quantity(&text).is_ok())?;
    type Reader = fn(i128) -> Option<Value>;
    let readers: [(&str, Reader); 4] = [
        ("sign", |micros| Some(Value::Int(micros.signum() as i64))),
        ("isInteger", |micros| Some(Value::Bool(integer(micros).is_some()))),
        ("asInteger", |micros| integer(micros).map(Value::Int)),
        ("asApproximateFloat", |micros| Some(Value::Float(micros as f64 / MICROS as f64))),
    ];
    for (name, read) in readers {
        context.add_function(name, move |This(this): This<Value>| {
            let result = downcast(&this).and_then(|CelQuantity(micros)| read(micros));
            result.ok_or_else(|| ExecutionError::function_error(name, "needs a quantity that fits"))
        })?;
    }
    for (name, sign) in [("add", 1), ("sub", -1)] {
        context.add_function(name, move |This(this): This<Value>, other: Value| {
            let other = match other {
                Value::Int(units) => Some(CelQuantity(i128::from(units) * MICROS)),
                other => downcast(&other),
            };
            let both = downcast::<CelQuantity>(&this).zip(other);
            let sum = both.and_then(|(a, b)| a.0.checked_add(b.0.checked_mul(sign)?));
            let error = || ExecutionError::function_error(name, "needs two quantities");
            sum.map(|sum| opaque(CelQuantity(sum))).ok_or_else(error)
        })?;
    }
    Ok(())
}

/// With `normalizes`, a leading `v`, leading zeros and missing parts are allowed.
fn version(text: &str, normalizes: bool) -> Outcome<CelVersion> {
    let normalized = || {
        let mut parts: Vec<String> = (text.strip_prefix('v').unwrap_or(text).splitn(3, '.'))
            .map(|part| part.parse::<u64>().map_or_else(|_| part.to_owned(), |n| n.to_string()))
            .collect();
        parts.resize(3, "0".to_owned());
        parts.join(".")
    };
    match if normalizes { normalized().parse() } else { text.parse() } {
        Ok(version) => Ok(CelVersion(Version { build: BuildMetadata::EMPTY, ..version })),
        Err(error) => Err(ExecutionError::function_error("semver", format!("{text:?}: {error}"))),
    }
}

fn add_versions(context: &mut Context) -> Result<(), DeclarationError> {
    fn parse(Arguments(arguments): Arguments) -> Outcome<CelVersion> {
        match &arguments[..] {
            [Value::String(text)] => version(text, false),
            [Value::String(text), Value::Bool(normalizes)] => version(text, *normalizes),
            _ => Err(ExecutionError::function_error("semver", "needs a string")),
        }
    }
    context.add_function("semver", |arguments: Arguments| parse(arguments).map(opaque))?;
    context.add_function("isSemver", |arguments: Arguments| parse(arguments).is_ok())?;
    for (position, name) in ["major", "minor", "patch"].into_iter().enumerate() {
        context.add_function(name, move |This(this): This<Value>| {
            let part =
                downcast(&this).map(|CelVersion(it)| [it.major, it.minor, it.patch][position]);
            let error = || ExecutionError::function_error(name, "needs a version");
            part.map(|part| Value::Int(part as i64)).ok_or_else(error)
        })?;
    }
    Ok(())
}
