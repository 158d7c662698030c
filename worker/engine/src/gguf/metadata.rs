//! A header's keys and values. Values stay in its bytes until they are asked for.

use std::iter;

use super::GgufHeader;
use super::value::{Kind, Value};
use crate::LoadError;

/// What a value can be read as.
pub(super) trait Item<'a>: Sized {
    const NAME: &'static str;

    fn read(kind: Kind, bytes: &'a [u8]) -> Option<Self>;
}

impl Item<'_> for usize {
    const NAME: &'static str = "whole number of zero or more";

    fn read(kind: Kind, bytes: &[u8]) -> Option<Self> {
        let is_whole = match kind {
            Kind::Unsigned(_) => true,
            Kind::Signed(_) => *bytes.last()? < 0x80,
            _ => false,
        };
        is_whole.then(|| (bytes.iter().rev()).fold(0, |high, &byte| high << 8 | Self::from(byte)))
    }
}

impl Item<'_> for f32 {
    const NAME: &'static str = "number";

    fn read(kind: Kind, bytes: &[u8]) -> Option<Self> {
        match kind {
            Kind::Float(4) => Some(Self::from_le_bytes(bytes.try_into().ok()?)),
            Kind::Float(_) => Some(f64::from_le_bytes(bytes.try_into().ok()?) as Self),
            Kind::Signed(4) => Some(i32::from_le_bytes(bytes.try_into().ok()?) as Self),
            _ => usize::read(kind, bytes).map(|whole| whole as Self),
        }
    }
}

impl Item<'_> for bool {
    const NAME: &'static str = "Boolean";

    fn read(kind: Kind, bytes: &[u8]) -> Option<Self> {
        (kind == Kind::Bool).then(|| bytes != [0])
    }
}

impl<'a> Item<'a> for &'a str {
    const NAME: &'static str = "UTF-8 string";

    fn read(kind: Kind, bytes: &'a [u8]) -> Option<Self> {
        str::from_utf8(bytes).ok().filter(|_| kind == Kind::Text)
    }
}

impl GgufHeader {
    pub(super) fn get<'a, T: Item<'a>>(&'a self, key: &str) -> Result<Option<T>, LoadError> {
        let read = |value: &Value| {
            let item = self.items(value).next().filter(|_| value.length.is_none());
            (item.flatten()).ok_or_else(|| self.corrupt(format!("{key} is not a {}", T::NAME)))
        };
        self.values.get(key).map(read).transpose()
    }

    pub(super) fn require<'a, T: Item<'a>>(&'a self, key: &str) -> Result<T, LoadError> {
        self.get(key)?.ok_or_else(|| self.lacks(key))
    }

    /// How many items an array has.
    pub(super) fn length(&self, key: &str) -> Result<usize, LoadError> {
        let value = self.values.get(key).ok_or_else(|| self.lacks(key))?;
        (value.length).ok_or_else(|| self.corrupt(format!("{key} is not an array")))
    }

    pub(super) fn array<'a, T: Item<'a>>(
        &'a self,
        key: &str,
        most: usize,
    ) -> Result<Vec<T>, LoadError> {
        let length = self.length(key)?;
        if length > most {
            return Err(self.corrupt(format!("{key} has {length} items, more than {most}")));
        }
        let items: Option<Vec<T>> = self.items(&self.values[key]).collect();
        items.ok_or_else(|| self.corrupt(format!("an item of {key} is not a {}", T::NAME)))
    }

    fn items<'a, T: Item<'a>>(
        &'a self,
        value: &Value,
    ) -> impl Iterator<Item = Option<T>> + use<'a, T> {
        let (kind, mut rest) = (value.kind, &self.bytes[value.bytes.clone()]);
        iter::from_fn(move || {
            let length = kind
                .bytes()
                .or_else(|| usize::read(Kind::Unsigned(8), rest.split_off(..8)?))?;
            Some(T::read(kind, rest.split_off(..length)?))
        })
    }

    fn lacks(&self, key: &str) -> LoadError {
        self.corrupt(format!("it has no {key}"))
    }
}
