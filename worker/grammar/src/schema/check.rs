//! Checks that need the whole graph: which shapes have a value, and whether a `oneOf` is exclusive.

use std::mem;

use super::alternative::Branches;
use super::graph::Graph;
use super::shape::{NodeId, Object, Shape};
use crate::{Result, refusal};

/// How far into two values to look for what tells them apart.
const MAX_TAG_DEPTH: usize = 6;

impl Graph<'_> {
    /// Leaves only shapes that some finite value has, so that no answer is led into a dead end.
    pub(super) fn drop_impossible_shapes(&mut self) -> Result<()> {
        let mut possible = vec![false; self.nodes.len()];
        let mut has_changed = true;
        while mem::take(&mut has_changed) {
            // A node mostly comes before those inside it.
            for (id, node) in self.nodes.iter().enumerate().rev() {
                self.budget.spend(1)?;
                for (shape, _) in &node.shapes {
                    if possible[id] {
                        break;
                    }
                    self.budget.spend(width(shape))?;
                    possible[id] = is_possible(shape, &possible);
                    has_changed |= possible[id];
                }
            }
        }
        for node in &mut self.nodes {
            node.shapes
                .retain(|(shape, _)| is_possible(shape, &possible));
        }
        Ok(())
    }

    /// A `oneOf` is enforced as an `anyOf`, which is the same only if no value has two branches.
    pub(super) fn check_one_of(&self) -> Result<()> {
        for node in &self.nodes {
            let shapes: Vec<_> = node.shapes.iter().filter(|it| !it.1.is_empty()).collect();
            for (index, (a, a_branches)) in shapes.iter().enumerate() {
                for (b, b_branches) in &shapes[..index] {
                    self.budget.spend(a_branches.len() * b_branches.len())?;
                    if are_rivals(a_branches, b_branches) && !self.can_tell_apart(a, b)? {
                        return Err(refusal(
                            "the choices of a oneOf cannot be told apart, so write anyOf",
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    fn can_tell_apart(&self, a: &Shape, b: &Shape) -> Result<bool> {
        // A tag is mostly at the top, and a deep search costs much more.
        any(1..=MAX_TAG_DEPTH, |depth| self.are_disjoint(a, b, depth))
    }

    /// False if they may have a value in common.
    fn are_disjoint(&self, a: &Shape, b: &Shape, depth: usize) -> Result<bool> {
        Ok(match (a, b) {
            (Shape::Boolean(Some(a)), Shape::Boolean(Some(b))) => a != b,
            (Shape::Number(a), Shape::Number(b)) => a.is_disjoint_from(b),
            (Shape::StringLiteral(a), Shape::StringLiteral(b)) => {
                self.budget.spend(a.len().min(b.len()) / 64)?;
                a != b
            }
            (Shape::Object(a), Shape::Object(b)) if depth > 0 => {
                self.has_tag(a, b, depth - 1)? || self.has_tag(b, a, depth - 1)?
            }
            _ => type_of(a) != type_of(b),
        })
    }

    /// Whether `a` requires a property that `b` cannot have with the same value.
    fn has_tag(&self, a: &Object, b: &Object, depth: usize) -> Result<bool> {
        self.budget.spend(a.properties.len() / 4)?;
        any(a.properties.iter().filter(|it| it.is_required), |tag| {
            let position = b.properties.iter().position(|it| it.name == tag.name);
            let compared = position.unwrap_or(b.properties.len());
            self.budget
                .spend((1 + compared) * (1 + tag.name.len() / 64))?;
            match position {
                Some(at) => self.are_nodes_disjoint(tag.node, b.properties[at].node, depth),
                None if b.patterns.is_empty() => {
                    self.are_nodes_disjoint(tag.node, b.additional, depth)
                }
                None => Ok(false),
            }
        })
    }

    fn are_nodes_disjoint(&self, a: NodeId, b: NodeId, depth: usize) -> Result<bool> {
        let overlap = any(&self.nodes[a].shapes, |(a, _)| {
            any(&self.nodes[b].shapes, |(b, _)| {
                self.budget.spend(2)?;
                Ok(!self.are_disjoint(a, b, depth)?)
            })
        });
        Ok(!overlap?)
    }
}

fn any<T>(items: impl IntoIterator<Item = T>, test: impl Fn(T) -> Result<bool>) -> Result<bool> {
    let mut outcomes = items.into_iter().map(test);
    (outcomes.find(|outcome| *outcome != Ok(false))).unwrap_or(Ok(false))
}

/// Whether they take different branches of the same `oneOf`.
fn are_rivals(a: &Branches, b: &Branches) -> bool {
    (a.iter()).any(|a| b.iter().any(|b| a.0 == b.0 && a.1 != b.1))
}

fn type_of(shape: &Shape) -> &'static str {
    match shape {
        Shape::Null => "null",
        Shape::Boolean(_) => "boolean",
        Shape::Number(_) => "number",
        Shape::StringLiteral(_) | Shape::String(_) | Shape::Unenforceable(_) => "string",
        Shape::Array(_) => "array",
        Shape::Object(_) => "object",
    }
}

fn width(shape: &Shape) -> usize {
    1 + match shape {
        Shape::Array(array) => array.prefix.len(),
        Shape::Object(object) => object.properties.len() + object.patterns.len(),
        _ => 0,
    }
}

fn is_possible(shape: &Shape, possible: &[bool]) -> bool {
    match shape {
        Shape::Array(array) => {
            let items = array.prefix.iter().chain([&array.rest]);
            items.take(array.size.least).all(|&item| possible[item])
        }
        Shape::Object(object) => {
            let properties = || object.properties.iter();
            let patterns = object.patterns.iter().filter(|it| possible[it.node]);
            let keys = properties().filter(|it| possible[it.node]).count()
                + patterns.map(|it| it.keys).sum::<usize>();
            properties().all(|it| possible[it.node] || !it.is_required)
                && (keys >= object.size.least || possible[object.additional])
        }
        _ => true,
    }
}
