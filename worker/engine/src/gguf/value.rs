//! The types of the values in a header.

use std::ops::Range;

/// The type number that is followed by the items' type and their count.
pub(super) const ARRAY: u32 = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Of this many bytes.
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bool,
    /// A length of eight bytes, and then the text.
    Text,
}

impl Kind {
    pub(super) fn of(number: u32) -> Option<Self> {
        Some(match number {
            0 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            7 => Self::Bool,
            8 => Self::Text,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => return None,
        })
    }

    pub(super) fn bytes(self) -> Option<usize> {
        match self {
            Self::Unsigned(bytes) | Self::Signed(bytes) | Self::Float(bytes) => Some(bytes),
            Self::Bool => Some(1),
            Self::Text => None,
        }
    }
}

pub(super) struct Value {
    pub kind: Kind,
    /// `None` unless it is an array.
    pub length: Option<usize>,
    pub bytes: Range<usize>,
}
