//! Multiplies out the keywords that combine subschemas.

use std::collections::HashMap;

use serde_json::Value;

use super::alternative::{Address, Alternative, Part};
use super::budget;
use super::graph::Graph;
use crate::{Result, refusal};

#[derive(Clone, Copy)]
enum Step<'a> {
    Visit(Part<'a>),
    /// Adds a subschema's plain keywords.
    Keep(&'a Value),
    /// Follows the `$ref` of this subschema.
    Enter(&'a Value),
    Leave(Address),
    AnyOf(&'a [Value]),
    Enum(&'a [Value]),
    /// The subschema that has the keyword, and its branches.
    OneOf(Address, &'a [Value]),
}

#[derive(Clone, Default)]
struct Path<'a> {
    so_far: Alternative<'a>,
    /// The next step is the last.
    steps: Vec<Step<'a>>,
    /// The target of each `$ref` so far, and whether the path is still inside it.
    entered: HashMap<Address, bool>,
}

impl<'a> Graph<'a> {
    pub(super) fn expand(&mut self, parts: &[Part<'a>]) -> Result<Vec<Alternative<'a>>> {
        let mut paths = vec![Path {
            steps: parts.iter().rev().copied().map(Step::Visit).collect(),
            ..Path::default()
        }];
        let mut alternatives = Vec::new();
        while let Some(mut path) = paths.pop() {
            match path.steps.pop() {
                Some(step) => self.follow(step, path, &mut paths)?,
                None => alternatives.push(path.so_far),
            }
        }
        Ok(alternatives)
    }

    /// Adds to `paths` each way in which `path` goes on after `step`.
    fn follow(
        &mut self,
        step: Step<'a>,
        mut path: Path<'a>,
        paths: &mut Vec<Path<'a>>,
    ) -> Result<()> {
        self.budget.spend(budget::PART)?;
        match step {
            Step::Visit(Part::Schema(Value::Bool(false))) => return Ok(()),
            Step::Visit(Part::Schema(schema)) => {
                self.check_keywords(schema)?;
                let steps = steps_of(schema);
                let keywords = schema.as_object().map_or(0, serde_json::Map::len);
                self.budget.spend(keywords + steps.len() * budget::PART)?;
                path.steps.extend(steps.into_iter().rev());
            }
            Step::Visit(literal) => path.so_far.parts.push(literal),
            Step::Keep(schema) => path.so_far.parts.push(Part::Schema(schema)),
            Step::Enter(schema) => {
                let target = self.resolve(schema)?;
                match path.entered.get(&Part::Schema(target).address()) {
                    Some(true) => {
                        return Err(refusal(
                            "a $ref leads back to itself with no object or array in between, so \
                             no answer can be checked against it",
                        ));
                    }
                    Some(false) => {}
                    None => {
                        path.entered.insert(target, true);
                        (path.steps)
                            .extend([Step::Leave(target), Step::Visit(Part::Schema(target))]);
                    }
                }
            }
            Step::Leave(target) => _ = path.entered.insert(target, false),
            Step::AnyOf(options) | Step::Enum(options) | Step::OneOf(_, options) => {
                let Alternative { parts, branches } = &path.so_far;
                let size = parts.len() + branches.len() + path.steps.len() + path.entered.len();
                self.budget
                    .spend(options.len() * (budget::PART + 4 * size))?;
                for (index, option) in options.iter().enumerate().rev() {
                    let mut path = path.clone();
                    path.steps.push(Step::Visit(match step {
                        Step::Enum(_) => Part::Literal(option),
                        _ => Part::Schema(option),
                    }));
                    if let Step::OneOf(owner, _) = step {
                        path.so_far.branches.push((owner, index));
                    }
                    paths.push(path);
                }
                return Ok(());
            }
        }
        paths.push(path);
        Ok(())
    }
}

/// In the order of the keywords, which decides the order of an answer's properties.
fn steps_of(schema: &Value) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    for (name, value) in schema.as_object().into_iter().flatten() {
        let list = value.as_array().map_or(&[][..], Vec::as_slice);
        match name.as_str() {
            "properties" => steps.push(Step::Keep(schema)),
            "$ref" => steps.push(Step::Enter(schema)),
            "const" => steps.push(Step::Visit(Part::Literal(value))),
            "enum" => steps.push(Step::Enum(list)),
            "anyOf" => steps.push(Step::AnyOf(list)),
            "oneOf" => steps.push(Step::OneOf(schema, list)),
            "allOf" => steps.extend(list.iter().map(Part::Schema).map(Step::Visit)),
            _ => {}
        }
    }
    if schema.is_object() && schema.get("properties").is_none() {
        steps.push(Step::Keep(schema));
    }
    steps
}
