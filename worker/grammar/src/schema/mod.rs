//! Rewrites a schema as a flat list of definitions, each a choice among values of single types.
//!
//! A node is a set of subschemas that all apply to one value. `expand` multiplies out their
//! `allOf`, `anyOf`, `oneOf`, `enum` and `$ref` into alternatives, and `merge` joins the keywords
//! of each alternative. The values inside an array or an object are nodes again. Equal sets are one
//! node, so recursion ends. `check` then finds the nodes that no value obeys, and `emit` writes the
//! rest for llguidance. Every step spends from one budget.
//!
//! The result may allow a little less than the schema, and never allows more.

mod alternative;
mod budget;
mod check;
mod emit;
mod expand;
mod graph;
mod keywords;
mod merge;
mod number;
mod references;
mod shape;
mod string;

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use self::alternative::Part;
use self::budget::Budget;
use self::emit::Simplified;
use self::graph::Graph;
use self::references::References;
use self::string::Patterns;
use crate::{Result, refusal};

pub(crate) const NO_ANSWER: &str = "no answer obeys it; look for a minimum above its maximum, \
    types or constants that conflict, or an object that must contain itself";

pub(crate) fn simplify(schema: &Value) -> Result<Simplified> {
    keywords::check_root(schema)?;
    let draft = schema["$schema"].as_str().unwrap_or_default();
    let mut graph = Graph {
        nodes: Vec::new(),
        ids: HashMap::new(),
        checked: HashSet::new(),
        references: References::new(schema),
        patterns: Patterns::default(),
        budget: Budget::default(),
        is_old_draft: draft.contains("draft-0") || draft.contains("2019-09"),
    };
    graph.node(Vec::new())?;
    let root = graph.node(vec![Part::Schema(schema)])?;
    let mut next = 0;
    while let Some(node) = graph.nodes.get(next) {
        let alternatives = graph.expand(&node.parts.clone())?;
        graph.nodes[next].shapes = graph.shapes(alternatives)?;
        next += 1;
    }
    graph.drop_impossible_shapes()?;
    graph.check_one_of()?;
    if graph.is_impossible(root) {
        return Err(refusal(NO_ANSWER));
    }
    graph.emit(root)
}
