//! Estimates what an expression costs, and refuses one that could exhaust the stack, the memory or
//! the time. An API server has an estimate of its own, but it allows far more than can be spent on
//! every device of a cluster, and a forecast takes expressions that no API server has seen.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

use crate::limits;

/// Over all the comprehensions of one evaluation.
pub const ITERATIONS_MAX: u64 = 128;
pub const RANGE_MAX: u64 = 128;
/// An unoptimised build takes about 40 KB of stack for each level.
const DEPTH_MAX: usize = 32;
pub const TOO_DEEP: &str = "is nested too deeply";
/// Sizes are rough counts of bytes. This is the longest attribute.
const DEVICE_SIZE: u64 = 64;
/// An operation costs 1, and 1 more for each so many bytes that it goes through.
const BYTES_PER_COST: u64 = 8;
/// Of making the variable `device`.
const BASE_COST: u64 = 100;
/// The result of one of these can be as large as the product of its arguments.
const MULTIPLYING: [&str; 3] = ["replace", "join", "format"];
/// Each of these compares all of one argument with all of another.
const QUADRATIC: [&str; 5] = ["contains", "equivalent", "indexOf", "intersects", "lastIndexOf"];

/// The cost of one evaluation, in operations.
pub fn estimate(expression: &IdedExpr) -> Result<u64, String> {
    let mut estimator = Estimator { variables: Vec::new(), iterations: 1, cost: BASE_COST };
    estimator.size_of(expression, 0)?;
    Ok(estimator.cost)
}

struct Estimator<'e> {
    /// The size of each variable in scope, innermost last.
    variables: Vec<(&'e str, u64)>,
    /// How often the enclosing comprehensions could evaluate the current expression.
    iterations: u64,
    cost: u64,
}

impl<'e> Estimator<'e> {
    fn spend(&mut self, bytes: u64) -> Result<(), String> {
        self.cost += self.iterations * (1 + bytes / BYTES_PER_COST);
        if self.cost > limits::SELECTOR_COST_PER_POD {
            let most = limits::SELECTOR_COST_PER_POD;
            return Err(format!("could take over {most} operations for one device"));
        }
        Ok(())
    }

    /// An upper bound on the size of the expression's value. Adds the expression's cost.
    fn size_of(&mut self, expression: &'e IdedExpr, depth: usize) -> Result<u64, String> {
        if depth > DEPTH_MAX {
            return Err(TOO_DEEP.to_owned());
        }
        let (size, bytes_read) = match &expression.expr {
            Expr::Literal(LiteralValue::String(text)) => (text.inner().len() as u64, 0),
            Expr::Literal(LiteralValue::Bytes(bytes)) => (bytes.inner().len() as u64, 0),
            Expr::Literal(_) | Expr::Unspecified | Expr::Struct(_) => (1, 0),
            Expr::Ident(name) => {
                let variable = self.variables.iter().rfind(|(known, _)| known == name);
                (variable.map_or(DEVICE_SIZE, |(_, size)| *size), 0)
            }
            Expr::Select(select) => (self.size_of(&select.operand, depth + 1)?, 0),
            Expr::List(list) => {
                let size = self.sizes_of(&list.elements, depth)?.iter().sum();
                (size, size)
            }
            Expr::Map(map) => {
                let parts = map.entries.iter().flat_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => [&entry.key, &entry.value],
                    EntryExpr::StructField(field) => [&field.value, &field.value],
                });
                let size = self.sizes_of(parts, depth)?.iter().sum();
                (size, size)
            }
            Expr::Call(call) => self.of_call(call, depth)?,
            Expr::Comprehension(comprehension) => (self.of_comprehension(comprehension, depth)?, 0),
        };
        self.spend(bytes_read)?;
        Ok(size.max(1))
    }

    fn sizes_of(
        &mut self,
        expressions: impl IntoIterator<Item = &'e IdedExpr>,
        depth: usize,
    ) -> Result<Vec<u64>, String> {
        expressions.into_iter().map(|expression| self.size_of(expression, depth + 1)).collect()
    }

    /// The size of the result, and the bytes that the function goes through.
    fn of_call(&mut self, call: &'e CallExpr, depth: usize) -> Result<(u64, u64), String> {
        let sizes = self.sizes_of(call.target.as_deref().into_iter().chain(&call.args), depth)?;
        let sum: u64 = sizes.iter().sum();
        let product = sizes.iter().rev().take(2).fold(1, |all, size| size.saturating_mul(all));
        let size_limit = limits::SELECTOR_COST_PER_POD * BYTES_PER_COST;
        // A namespace such as `sets` may be part of the name.
        let (size, bytes_read) = match call.func_name.rsplit('.').next().unwrap_or_default() {
            operators::LOGICAL_AND | operators::LOGICAL_OR => (1, 0),
            operators::EQUALS | operators::NOT_EQUALS | operators::IN => (1, sum),
            operators::INDEX => (sizes[0], 0),
            operators::CONDITIONAL => (sizes[1].max(sizes[2]), 0),
            "range" => (RANGE_MAX * BYTES_PER_COST, RANGE_MAX * BYTES_PER_COST),
            "distinct" => (sum, sum.saturating_mul(sum)),
            "matches" => (1, product.saturating_add(32 * sum)),
            name if QUADRATIC.contains(&name) => (1, sum + product / BYTES_PER_COST),
            name if MULTIPLYING.contains(&name) => {
                let first = sizes.first().copied().unwrap_or(1);
                let size = first.saturating_mul((sum - first).max(1));
                (size, size)
            }
            _ => (sum, sum),
        };
        Ok((size, bytes_read.min(size_limit)))
    }

    /// Covers macros such as `map` and `exists`, and `cel.bind`, which is a loop over nothing.
    fn of_comprehension(
        &mut self,
        comprehension: &'e ComprehensionExpr,
        depth: usize,
    ) -> Result<u64, String> {
        let range = self.size_of(&comprehension.iter_range, depth + 1)?;
        let initial = self.size_of(&comprehension.accu_init, depth + 1)?;
        let length = match &comprehension.iter_range.expr {
            Expr::List(list) => list.elements.len() as u64,
            _ => range,
        };
        let length = length.clamp(1, ITERATIONS_MAX);
        let outer_iterations = self.iterations;
        let outer_variables = self.variables.len();
        self.iterations = (outer_iterations * length).min(ITERATIONS_MAX);
        let variables = [&comprehension.iter_var].into_iter().chain(&comprehension.iter_var2);
        self.variables.extend(variables.map(|name| (name.as_str(), range)));
        self.variables.push((&comprehension.accu_var, initial));
        self.size_of(&comprehension.loop_cond, depth + 1)?;
        let growth = self.size_of(&comprehension.loop_step, depth + 1)?.saturating_sub(initial);
        self.iterations = outer_iterations;
        self.variables.truncate(outer_variables);
        self.variables.push((&comprehension.accu_var, initial + length * growth));
        let size = self.size_of(&comprehension.result, depth + 1);
        self.variables.truncate(outer_variables);
        size
    }
}
