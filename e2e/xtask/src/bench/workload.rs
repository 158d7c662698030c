//! What the engine benchmark times.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Workload {
    Prefill,
    #[value(name = "decode-1")]
    DecodeOne,
    #[value(name = "decode-16")]
    DecodeSixteen,
}

impl Workload {
    pub fn title(self) -> &'static str {
        match self {
            Self::Prefill => "prefill of 512",
            Self::DecodeOne => "decode, 1 sequence",
            Self::DecodeSixteen => "decode, 16 sequences",
        }
    }

    /// The sequences, and the tokens in each one's prompt and answer.
    pub fn sizes(self) -> [u32; 3] {
        match self {
            Self::Prefill => [1, 512, 0],
            Self::DecodeOne => [1, 32, 64],
            Self::DecodeSixteen => [16, 32, 24],
        }
    }
}
