//! Refuses an expression that could exhaust the stack or the memory. An API server refuses these by
//! its own estimate of cost, but a forecast takes expressions that no API server has seen.

use cel::IdedExpr;
use cel::common::ast::{ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

const DEPTH_MAX: usize = 64;
pub const TOO_DEEP: &str = "is nested too deeply";
/// Sizes are rough counts of bytes.
const SIZE_MAX: u64 = 1 << 20;
const DEVICE_SIZE: u64 = 256;
/// The result of one of these can be as large as the product of its arguments.
const MULTIPLYING: [&str; 3] = ["replace", "join", "format"];

pub fn check(expression: &IdedExpr) -> Result<(), String> {
    Sizes::default().of(expression, 0).map(drop).map_err(str::to_owned)
}

/// The size of each variable in scope, innermost last.
#[derive(Default)]
struct Sizes<'e>(Vec<(&'e str, u64)>);

impl<'e> Sizes<'e> {
    /// An upper bound on the size of the expression's value.
    fn of(&mut self, expression: &'e IdedExpr, depth: usize) -> Result<u64, &'static str> {
        if depth > DEPTH_MAX {
            return Err(TOO_DEEP);
        }
        let size = match &expression.expr {
            Expr::Literal(LiteralValue::String(text)) => text.inner().len() as u64,
            Expr::Literal(LiteralValue::Bytes(bytes)) => bytes.inner().len() as u64,
            Expr::Literal(_) | Expr::Unspecified | Expr::Struct(_) => 1,
            Expr::Ident(name) => {
                let variable = self.0.iter().rfind(|(known, _)| known == name);
                variable.map_or(DEVICE_SIZE, |(_, size)| *size)
            }
            Expr::Select(select) => self.of(&select.operand, depth + 1)?,
            Expr::List(list) => self.each(&list.elements, depth)?.iter().sum(),
            Expr::Map(map) => {
                let parts = map.entries.iter().flat_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => [&entry.key, &entry.value],
                    EntryExpr::StructField(field) => [&field.value, &field.value],
                });
                self.each(parts, depth)?.iter().sum()
            }
            Expr::Call(call) => {
                let sizes =
                    self.each(call.target.as_deref().into_iter().chain(&call.args), depth)?;
                match call.func_name.as_str() {
                    operators::LOGICAL_AND
                    | operators::LOGICAL_OR
                    | operators::EQUALS
                    | operators::NOT_EQUALS
                    | operators::IN => 1,
                    operators::INDEX => sizes[0],
                    operators::CONDITIONAL => sizes[1].max(sizes[2]),
                    name if MULTIPLYING.contains(&name) => {
                        sizes[0].saturating_mul(sizes[1..].iter().sum::<u64>().max(1))
                    }
                    _ => sizes.iter().sum(),
                }
            }
            Expr::Comprehension(comprehension) => self.of_comprehension(comprehension, depth)?,
        };
        if size > SIZE_MAX { Err("could build too large a value") } else { Ok(size.max(1)) }
    }

    fn each(
        &mut self,
        expressions: impl IntoIterator<Item = &'e IdedExpr>,
        depth: usize,
    ) -> Result<Vec<u64>, &'static str> {
        expressions.into_iter().map(|expression| self.of(expression, depth + 1)).collect()
    }

    /// Covers macros such as `map` and `exists`, and `cel.bind`.
    fn of_comprehension(
        &mut self,
        comprehension: &'e ComprehensionExpr,
        depth: usize,
    ) -> Result<u64, &'static str> {
        let range = self.of(&comprehension.iter_range, depth + 1)?;
        let initial = self.of(&comprehension.accu_init, depth + 1)?;
        let outer = self.0.len();
        let variables = [&comprehension.iter_var].into_iter().chain(&comprehension.iter_var2);
        self.0.extend(variables.map(|name| (name.as_str(), range)));
        self.0.push((&comprehension.accu_var, initial));
        self.of(&comprehension.loop_cond, depth + 1)?;
        let growth = self.of(&comprehension.loop_step, depth + 1)?.saturating_sub(initial);
        self.0.truncate(outer);
        self.0.push((&comprehension.accu_var, initial + range * growth));
        let size = self.of(&comprehension.result, depth + 1);
        self.0.truncate(outer);
        size
    }
}
