//! Where each of a model's tensors lies, and the format that it is loaded in.
//!
//! Matrices and vectors are plain lists, so loading, measuring and replacing them is the same for
//! every architecture. The [`Network`] says what each one is for.

mod builder;
pub(crate) mod decoder;
pub(crate) mod encoder;
mod place;
mod tensors;

use std::collections::BTreeSet;

use self::builder::{Builder, Find};
use self::decoder::Decoder;
pub(crate) use self::decoder::Projection;
use self::encoder::Encoder;
pub(crate) use self::place::Place;
pub(crate) use self::tensors::{MatrixId, Stack, VectorId, VectorLayout};
use super::config::{Config, Role};
use crate::LoadError;
use crate::format::Format;

#[derive(Debug, Clone)]
pub(crate) enum Network {
    Decoder(Decoder),
    Encoder(Encoder),
}

#[derive(Debug, Clone)]
pub(crate) struct Layout {
    /// In the order that a step reads them.
    pub matrices: Vec<Stack>,
    pub vectors: Vec<VectorLayout>,
    pub network: Network,
}

impl Layout {
    pub(crate) fn find(config: &Config, find: Find) -> Result<Self, LoadError> {
        let mut builder = Builder::new(find);
        let network = match &config.role {
            Role::Decoder(own) => Network::Decoder(Decoder::find(config, own, &mut builder)?),
            Role::Encoder(own) => Network::Encoder(Encoder::find(config, own, &mut builder)?),
        };
        Ok(Self {
            matrices: builder.matrices,
            vectors: builder.vectors,
            network,
        })
    }

    /// What gives a decoder's logits. An encoder has only its table of tokens.
    pub(crate) fn head(&self) -> MatrixId {
        match &self.network {
            Network::Decoder(decoder) => decoder.head,
            Network::Encoder(encoder) => encoder.embedding,
        }
    }

    /// The modules of a layer that an adapter may change, for each of its four matrices in the
    /// order that they are used. An encoder has none.
    pub(crate) fn projections(&self, layer: usize) -> [Vec<Projection>; 4] {
        match &self.network {
            Network::Decoder(decoder) => decoder.layers[layer].projections.clone(),
            Network::Encoder(_) => Default::default(),
        }
    }

    /// The parts of every matrix.
    pub(crate) fn matrices(&self) -> impl Iterator<Item = &Place> {
        self.matrices.iter().flat_map(|stack| &stack.parts)
    }

    pub(crate) fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        self.matrices.iter_mut().flat_map(|stack| &mut stack.parts)
    }

    /// Everything that is read, in an order that depends only on the config.
    pub(crate) fn places(&self) -> impl Iterator<Item = &Place> {
        let vectors = self.vectors.iter();
        let parts = vectors.flat_map(|vector| vector.parts.iter().chain(&vector.added_row));
        self.matrices().chain(parts)
    }

    pub(crate) fn formats(&self) -> BTreeSet<Format> {
        self.matrices().map(|place| place.shape.format).collect()
    }
}
