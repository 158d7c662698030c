//! Merges the keywords of an alternative, for each type that it allows.

use std::collections::HashSet;

use serde_json::Value;

use super::alternative::{Alternative, Branches, Part, names_in};
use super::graph::{Graph, NOTHING};
use super::number::Numbers;
use super::shape::{Array, KeyPattern, NodeId, Object, Property, Shape};
use super::{budget, keywords};
use crate::{Result, excerpt, refusal};

/// llguidance compares each pair of them.
const MAX_KEY_PATTERNS: usize = 50;

/// The subschemas of an array's first items, and that of the rest.
fn items_of(part: Part<'_>) -> (&[Value], Option<&Value>) {
    let list = |value| Value::as_array(value).map_or(&[][..], Vec::as_slice);
    match part {
        Part::Literal(literal) => (list(literal), None),
        Part::Schema(schema) => match schema.get("items") {
            Some(Value::Array(prefix)) => (prefix, schema.get("additionalItems")),
            rest => (list(&schema["prefixItems"]), rest),
        },
    }
}

impl<'a> Graph<'a> {
    pub(super) fn shapes(
        &mut self,
        alternatives: Vec<Alternative<'a>>,
    ) -> Result<Vec<(Shape<'a>, Branches)>> {
        let mut shapes = Vec::new();
        for alternative in alternatives {
            let lists = alternative.values("type").filter_map(Value::as_array);
            let work = alternative.parts.len() + lists.map(Vec::len).sum::<usize>();
            self.budget.spend(work * budget::PART)?;
            for name in keywords::TYPES {
                if alternative.allows(name)
                    && let Some(shape) = self.shape(&alternative, name)?
                {
                    (self.budget).spend(budget::SHAPE + work * budget::PART)?;
                    shapes.push((shape, alternative.branches.clone()));
                }
            }
        }
        // pydantic writes a `Decimal` as a number, or a string whose pattern has a look-ahead. The
        // number says all that the string could. Leaving out any other choice would change answers.
        if !shapes.iter().any(|it| matches!(it.0, Shape::Number(_))) {
            for (shape, _) in &shapes {
                if let Shape::Unenforceable(refusal) = shape {
                    return Err(refusal.clone());
                }
            }
        }
        Ok(shapes)
    }

    /// `None` if it has no value of this type.
    fn shape(&mut self, alternative: &Alternative<'a>, name: &str) -> Result<Option<Shape<'a>>> {
        Ok(match name {
            "null" => Some(Shape::Null),
            "boolean" => {
                let mut literals = alternative.literals().map(Value::as_bool);
                let first = literals.next().flatten();
                (literals.all(|it| it == first)).then_some(Shape::Boolean(first))
            }
            "integer" if alternative.allows("number") => None,
            "integer" | "number" => {
                Numbers::new(alternative, name == "integer")?.map(Shape::Number)
            }
            "string" => self.patterns.strings(alternative, &self.budget)?,
            "array" => self.array(alternative)?.map(Shape::Array),
            _ => self.object(alternative)?.map(Shape::Object),
        })
    }

    fn array(&mut self, alternative: &Alternative<'a>) -> Result<Option<Array>> {
        let Some(size) = alternative.size("minItems", "maxItems")? else {
            return Ok(None);
        };
        let parts = &alternative.parts;
        let lengths = parts.iter().map(|&part| items_of(part).0.len());
        let length = lengths.max().unwrap_or(0);
        let mut item = |index: usize| {
            self.budget.spend(parts.len() * budget::PART)?;
            let of_part = |&part| match (part, items_of(part)) {
                (Part::Literal(_), (items, _)) => Some(
                    items
                        .get(index)
                        .map_or(Part::Schema(&NOTHING), Part::Literal),
                ),
                (Part::Schema(_), (prefix, rest)) => prefix.get(index).or(rest).map(Part::Schema),
            };
            self.node(parts.iter().filter_map(of_part).collect())
        };
        Ok(Some(Array {
            prefix: (0..length).map(&mut item).collect::<Result<_>>()?,
            rest: item(length)?,
            size,
        }))
    }

    fn object(&mut self, alternative: &Alternative<'a>) -> Result<Option<Object<'a>>> {
        let Some(size) = alternative.size("minProperties", "maxProperties")? else {
            return Ok(None);
        };
        let required = alternative.required();
        let listed = alternative.parts.iter().flat_map(|part| match *part {
            Part::Schema(schema) => names_in(&schema["properties"]),
            Part::Literal(literal) => names_in(literal),
        });
        let names = self.distinct(listed.chain(required.iter().copied()))?;
        let required: HashSet<_> = required.into_iter().collect();
        if size.most.is_some_and(|most| most < required.len()) {
            return Ok(None);
        }
        let property = |name: &'a str| {
            let is_required = required.contains(name);
            let node = self.property(alternative, name)?;
            Ok(Property {
                name,
                node,
                is_required,
            })
        };
        let properties = names.iter().copied().map(property).collect::<Result<_>>()?;

        let patterns = self.distinct(alternative.values("patternProperties").flat_map(names_in))?;
        if patterns.len() > MAX_KEY_PATTERNS {
            return Err(refusal(format!(
                "an object may have at most {MAX_KEY_PATTERNS} patternProperties"
            )));
        }
        (self.budget).spend(patterns.len().pow(2) * budget::SEARCH / 2)?;
        let with_node = |pattern| {
            Ok(KeyPattern {
                pattern,
                node: self.free_key(alternative, Some(pattern))?,
                keys: (self.patterns).count_keys(pattern, &names, size.least, &self.budget)?,
            })
        };
        Ok(Some(Object {
            properties,
            patterns: patterns.into_iter().map(with_node).collect::<Result<_>>()?,
            additional: self.free_key(alternative, None)?,
            size,
        }))
    }

    fn distinct(&self, names: impl Iterator<Item = &'a str>) -> Result<Vec<&'a str>> {
        let (mut seen, mut distinct) = (HashSet::new(), Vec::new());
        for name in names {
            self.budget.spend(budget::PART + name.len())?;
            if seen.insert(name) {
                distinct.push(name);
            }
        }
        Ok(distinct)
    }

    fn property(&mut self, alternative: &Alternative<'a>, name: &str) -> Result<NodeId> {
        // A key has no `\u` escape, and these characters have no other.
        if (name.chars()).any(|it| it.is_ascii_control() && !"\u{8}\u{c}\n\r\t".contains(it)) {
            return Err(refusal(format!(
                "the name {:?} in 'properties' has a control character; remove it",
                excerpt(name)
            )));
        }
        let mut parts = Vec::new();
        for &part in &alternative.parts {
            self.budget.spend(budget::PART + name.len())?;
            match part {
                Part::Literal(literal) => {
                    parts.push(
                        literal
                            .get(name)
                            .map_or(Part::Schema(&NOTHING), Part::Literal),
                    );
                }
                Part::Schema(schema) => {
                    let before = parts.len();
                    parts.extend(schema["properties"].get(name).map(Part::Schema));
                    let patterns = schema["patternProperties"].as_object();
                    for (pattern, value) in patterns.into_iter().flatten() {
                        if self.patterns.is_match(pattern, name, &self.budget)? {
                            parts.push(Part::Schema(value));
                        }
                    }
                    if parts.len() == before {
                        parts.extend(schema.get("additionalProperties").map(Part::Schema));
                    }
                }
            }
        }
        self.node(parts)
    }

    /// The value of a key that is not listed, and matches only this pattern or none. llguidance
    /// refuses patterns that overlap.
    fn free_key(
        &mut self,
        alternative: &Alternative<'a>,
        pattern: Option<&'a str>,
    ) -> Result<NodeId> {
        if let Some(pattern) = pattern {
            self.patterns.check_key_pattern(pattern, &self.budget)?;
        }
        let work = budget::PART + pattern.map_or(0, str::len);
        self.budget.spend(alternative.parts.len() * work)?;
        let of_part = |part: &Part<'a>| match *part {
            Part::Literal(_) => Some(&NOTHING),
            Part::Schema(schema) => (pattern.and_then(|it| schema["patternProperties"].get(it)))
                .or(schema.get("additionalProperties")),
        };
        let parts = alternative.parts.iter().filter_map(of_part);
        self.node(parts.map(Part::Schema).collect())
    }
}
