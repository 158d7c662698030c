//! The nodes of a schema. Each step of the rewriting adds its methods in a file of its own.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::alternative::{Address, Branches, Part};
use super::budget::{self, Budget};
use super::keywords;
use super::references::References;
use super::shape::{NodeId, Shape};
use super::string::Patterns;
use crate::Result;

/// The schema that no value obeys.
pub(super) static NOTHING: Value = Value::Bool(false);

pub(super) struct Node<'a> {
    pub parts: Vec<Part<'a>>,
    pub shapes: Vec<(Shape<'a>, Branches)>,
}

pub(super) struct Graph<'a> {
    pub nodes: Vec<Node<'a>>,
    pub ids: HashMap<Vec<Address>, NodeId>,
    /// The subschemas whose keywords have been checked.
    pub checked: HashSet<Address>,
    pub references: References<'a>,
    pub patterns: Patterns<'a>,
    pub budget: Budget,
    /// Whether `$schema` names a draft from before `prefixItems`.
    pub is_old_draft: bool,
}

impl<'a> Graph<'a> {
    /// The node at which all of `parts` apply. It is expanded later.
    pub(super) fn node(&mut self, parts: Vec<Part<'a>>) -> Result<NodeId> {
        let mut seen = HashSet::new();
        let mut kept = Vec::new();
        for part in parts {
            self.budget.spend(budget::PART)?;
            let part = match part {
                Part::Schema(schema) => self.without_wrappers(schema)?.map(Part::Schema),
                Part::Literal(_) => Some(part),
            };
            kept.extend(part.filter(|part| seen.insert(part.address())));
        }
        let addresses = kept.iter().map(|part| part.address()).collect();
        let id = *self.ids.entry(addresses).or_insert(self.nodes.len());
        if id == self.nodes.len() {
            self.nodes.push(Node {
                parts: kept,
                shapes: Vec::new(),
            });
        }
        Ok(id)
    }

    /// Follows a `$ref` that stands alone, so that all uses of a definition share one node. `None`
    /// if the schema allows anything.
    pub(super) fn without_wrappers(&mut self, mut schema: &'a Value) -> Result<Option<&'a Value>> {
        // A longer chain, or a loop, is left to `expand`.
        for _ in 0..4 {
            self.check_keywords(schema)?;
            let Value::Object(keywords) = schema else {
                return Ok((schema == false).then_some(&NOTHING));
            };
            self.budget.spend(keywords.len())?;
            let mut enforced = keywords
                .iter()
                .filter(|(name, _)| keywords::is_enforced(name));
            schema = match (enforced.next(), enforced.next()) {
                (None, _) => return Ok(None),
                (Some((name, _)), None) if name == "$ref" => self.resolve(schema)?,
                (Some((name, Value::Array(all))), None) if name == "allOf" && all.len() == 1 => {
                    &all[0]
                }
                _ => break,
            };
        }
        Ok(Some(schema))
    }

    pub(super) fn resolve(&mut self, schema: &'a Value) -> Result<&'a Value> {
        (self.budget).spend(schema["$ref"].as_str().map_or(0, str::len))?;
        self.references.resolve(schema)
    }

    pub(super) fn check_keywords(&mut self, schema: &Value) -> Result<()> {
        if self.checked.insert(schema) {
            keywords::check(schema, self.is_old_draft)?;
        }
        Ok(())
    }

    /// Only meaningful once the impossible shapes have been dropped.
    pub(super) fn is_impossible(&self, node: NodeId) -> bool {
        self.nodes[node].shapes.is_empty()
    }
}
