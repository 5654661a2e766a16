//! CEL selectors, and a cache of their results.

mod cost;
mod library;

use std::sync::{Arc, LazyLock};

use cel::Program;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::library::Interpreter;
use super::device::{Device, NodeDevices};
use crate::text::sanitize;
use crate::{HashMap, limits};

/// About 50 MB. Past either bound the cache starts again, which costs time but changes no answer.
const RESULTS_KEPT: usize = 500_000;
const PROGRAMS_KEPT: usize = 2000;
/// The parser recurses once for each operator of a chain, and has no limit of its own on that.
const PARSER_STACK_BYTES: usize = 256 << 20;
/// A message shows this many characters of an expression or an error.
const SHOWN: usize = 200;

/// Results follow from an expression and a node's devices alone, so one cache serves the process.
static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Cache {
    interpreter: Interpreter,
    by_expression: HashMap<Arc<str>, Compiled>,
    results: usize,
}

struct Compiled {
    /// With its cost.
    program: Result<(Program, u64), String>,
    /// By [`NodeDevices::digest`].
    results: HashMap<Uuid, Arc<[Option<bool>]>>,
}

impl Cache {
    fn compiled(&mut self, expression: &Arc<str>) -> (&Interpreter, &mut Compiled) {
        if self.results > RESULTS_KEPT || self.by_expression.len() > PROGRAMS_KEPT {
            self.by_expression.clear();
            self.results = 0;
        }
        let compiled = self.by_expression.entry(expression.clone()).or_insert_with(|| Compiled {
            program: compile(&self.interpreter, expression),
            results: HashMap::default(),
        });
        (&self.interpreter, compiled)
    }
}

fn compile(interpreter: &Interpreter, expression: &str) -> Result<(Program, u64), String> {
    if expression.len() > limits::SELECTOR_BYTES {
        return Err(format!("is longer than {} bytes", limits::SELECTOR_BYTES));
    }
    let parse = || {
        let program = interpreter.compile(expression)?;
        let cost = cost::estimate(program.expression())?;
        Ok((program, cost))
    };
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let parser = parser.spawn_scoped(scope, parse).map_err(|error| error.to_string())?;
        parser.join().unwrap_or_else(|_| Err("could not be parsed".to_owned()))
    })
}

/// One line of at most [`SHOWN`] characters.
fn shortened(text: &str) -> String {
    let line = sanitize(&Vec::from_iter(text.split_whitespace()).join(" "));
    let more = if line.chars().count() > SHOWN { "..." } else { "" };
    line.chars().take(SHOWN).chain(more.chars()).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DeviceSelector(Arc<str>);

impl DeviceSelector {
    /// The error says what is wrong with the expression.
    pub fn new(expression: &str) -> Result<Self, String> {
        let selector = Self(expression.into());
        let mut cache = CACHE.lock();
        match &cache.compiled(&selector.0).1.program {
            Ok(_) => Ok(selector),
            Err(error) => Err(shortened(error)),
        }
    }

    /// About how many operations it takes for one device.
    pub fn cost(&self) -> u64 {
        CACHE.lock().compiled(&self.0).1.program.as_ref().map_or(0, |(_, cost)| *cost)
    }

    pub(crate) fn evaluate(&self, device: &Device) -> Result<bool, String> {
        let mut cache = CACHE.lock();
        let (interpreter, compiled) = cache.compiled(&self.0);
        let (program, _) = compiled.program.as_ref().map_err(|error| shortened(error))?;
        interpreter.evaluate(program, device).map_err(|error| shortened(&error))
    }

    /// The result for each of the node's devices. `None` stands for an error.
    pub(super) fn results_for(&self, node: &NodeDevices) -> Arc<[Option<bool>]> {
        let mut cache = CACHE.lock();
        let (interpreter, compiled) = cache.compiled(&self.0);
        let known = compiled.results.get(&node.digest);
        if let Some(results) = known.filter(|results| results.len() == node.devices.len()) {
            return results.clone();
        }
        let evaluate =
            |device| interpreter.evaluate(&compiled.program.as_ref().ok()?.0, device).ok();
        let results: Arc<[_]> = node.devices.iter().map(evaluate).collect();
        compiled.results.insert(node.digest, results.clone());
        cache.results += 1;
        results
    }
}

impl std::fmt::Display for DeviceSelector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}`", shortened(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dra::{Attribute, DeviceCapacity, DeviceId};

    fn evaluate(expression: &str) -> Result<bool, String> {
        let memory = DeviceCapacity { value: (80 << 30) * 1_000_000, policy: Default::default() };
        let attributes = [
            ("name", Attribute::String("NVIDIA H100".into())),
            ("index", Attribute::Int(3)),
            ("capability", Attribute::Version("8.9.0".into())),
            ("other.example/linked", Attribute::Bool(true)),
        ];
        let device = Device {
            id: DeviceId::new("d", "pool", "gpu-0"),
            kind: Default::default(),
            attributes: attributes.map(|(name, value)| (name.to_owned(), value)).into(),
            capacity: [("memory".to_owned(), memory)].into(),
            is_shareable: false,
            draws: Vec::new(),
            taints: Vec::new(),
            unusable: None,
        };
        DeviceSelector::new(expression)?.evaluate(&device)
    }

    #[test]
    fn selectors_see_a_device_as_kubernetes_shows_it() {
        for expression in [
            &format!("1{} == 32", "+1".repeat(31)),
            "device.driver == 'd' && !device.allowMultipleAllocations",
            "device.attributes['d'].index > 2.5 && device.attributes['other.example'].linked",
            "device.attributes['d'].name.lowerAscii().matches('^nvidia h[0-9]+$')",
            "matches('GPU-0a1b', '^GPU-[0-9a-f]{4,36}$') && !device.driver.matches(r'\\d')",
            "['A100', 'H100', 'H200', 'B200'].exists(m, device.attributes['d'].name.contains(m))",
            &format!("device.driver in [{}'d']", format!("'{}',", "0".repeat(40)).repeat(200)),
            "device.attributes['none'].size() == 0 && !('none' in device.attributes)",
            "!has(device.attributes['none'].x) && !has(device.capacity['d'].x)",
            "device.attributes['d'].?x.orValue(1) == 1",
            "device.attributes['d'].x == 1 || true",
            "device.attributes.exists(domain, domain == 'other.example')",
            "cel.bind(d, device.attributes['d'], d.index in [1, 3] && sets.contains([3], [d.index]))",
            "device.capacity['d'].memory == quantity('81920Mi')",
            "device.capacity['d'].memory.compareTo(quantity('80G')) == 1",
            "device.capacity['d'].memory.sub(quantity('81Gi')).sign() == -1",
            "quantity('-1').add(3).asInteger() == 2 && !quantity('500m').isInteger()",
            "quantity('500m').asApproximateFloat() == 0.5 && !isQuantity('1GB')",
            "device.attributes['d'].capability.isLessThan(semver('8.10.0'))",
            "device.attributes['d'].capability == semver('8.9.0+build') && !isSemver('8.9')",
            "semver('v8.09', true).minor() == 9 && semver('1.0.0').isGreaterThan(semver('1.0.0-rc'))",
        ] {
            assert_eq!(evaluate(expression), Ok(true), "{expression}");
        }
    }

    #[test]
    fn a_bad_selector_is_an_error_that_names_its_cause() {
        let doubling = (0..40).fold("x0.size() > 0".to_owned(), |inner, level| {
            let outer = level + 1;
            format!("cel.bind(x{level}, x{outer} + x{outer} + x{outer} + x{outer}, {inner})")
        });
        let growing = format!("['a']{}.size() > 0", ".map(x, x + x + x + x)".repeat(20));
        for (expression, cause) in [
            ("device.attributes['d'].nope == 'x'", "nope"),
            ("device.capacity['d'].memory >= quantity('1Gi')", "overload"),
            ("device.driver.shout()", "shout"),
            ("quantity('much').sign() == 1", "much"),
            ("device.driver", "true or false"),
            ("device.driver ==", "Syntax error"),
            ("lists.range(20).all(a, [1, 2, 3, 4, 5, 6, 7].all(b, true))", "iteration"),
            ("lists.range(100).all(a, device.driver.matches('^d+$'))", "operations"),
            ("device.driver.matches('(.?){1000}')", "size limit"),
            ("lists.range(100).distinct().size() > 0", "operations"),
            (&format!("cel.bind(x40, 'a', {doubling})"), "operations"),
            (&growing, "operations"),
            (&format!("1{} > 0", "+1".repeat(5000)), "nested"),
            (&format!("device{}", ".a".repeat(5000)), "nested"),
            (&format!("{}true{}", "(".repeat(5000), ")".repeat(5000)), "nested"),
            (&format!("{}true", "true?true:".repeat(1000)), "nested"),
            (&" ".repeat(20_000), "longer"),
        ] {
            let error = evaluate(expression).expect_err(expression);
            assert!(error.contains(cause), "{}: {error}", shortened(expression));
        }
    }
}
