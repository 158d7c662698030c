//! The values of one type that an alternative allows.

use serde_json::Value;

use super::alternative::Size;
use super::number::Numbers;
use crate::Refusal;

/// An index into the graph's nodes.
pub(super) type NodeId = usize;

/// The node of no subschemas, which every value obeys.
pub(super) const ANYTHING: NodeId = 0;

pub(super) enum Shape<'a> {
    Null,
    Boolean(Option<bool>),
    Number(Numbers),
    StringLiteral(&'a str),
    /// Its schema for llguidance.
    String(Value),
    /// Strings that cannot be enforced, which a node may do without if it also allows numbers.
    Unenforceable(Refusal),
    Array(Array),
    Object(Object<'a>),
}

pub(super) struct Array {
    pub prefix: Vec<NodeId>,
    pub rest: NodeId,
    pub size: Size,
}

pub(super) struct Object<'a> {
    /// Every required name is among them.
    pub properties: Vec<Property<'a>>,
    pub patterns: Vec<KeyPattern<'a>>,
    pub additional: NodeId,
    pub size: Size,
}

pub(super) struct KeyPattern<'a> {
    pub pattern: &'a str,
    pub node: NodeId,
    /// How many keys that are not listed match it, counted only as far as the object needs.
    pub keys: usize,
}

pub(super) struct Property<'a> {
    pub name: &'a str,
    pub node: NodeId,
    pub is_required: bool,
}
