//! Builds the tokenizer that a header describes.

use std::collections::BTreeMap;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{self, Prepend, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer, decoders, pre_tokenizers};
use warmset_inference::excerpt;

use super::GgufHeader;
use super::metadata::Item;
use super::splitting::Splitting;
use crate::model::config::Config;
use crate::{LoadError, Sampling};

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";

/// Llama 3 has 280,000.
const MAX_MERGES: usize = 1 << 22;
/// Finding a piece's merges takes time with the square of its length. Real ones stay under 100.
const MAX_PIECE_BYTES: usize = 256;
/// What a merge takes in memory besides its text.
const MERGE_BYTES: usize = 100;
/// The merges that are worked out may take this many times the header. Llama 2's take nine.
const MAX_MERGE_GROWTH: usize = 24;

/// How `SentencePiece` writes a space.
const SPACE: &str = "▁";

/// A file names one end token where `generation_config.json` may list several, so the usual ones
/// are known by their text, as llama.cpp knows them.
const USUAL_ENDS: [&str; 8] = [
    "</s>",
    "<end_of_turn>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
];

/// Some exports of a tuned Gemma make these plain pieces, which a chat's text would not yield.
const GEMMA_MARKERS: [&str; 2] = ["<start_of_turn>", "<end_of_turn>"];

const NORMAL: usize = 1;
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
/// Fills the vocabulary up to the embedding's rows.
const UNUSED: usize = 5;

/// All that a file says about its model's text.
pub(crate) struct Embedded {
    pub tokenizer: Tokenizer,
    /// What every prompt begins with.
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    /// `bos_token` and its like, which templates use by name.
    pub named_tokens: BTreeMap<String, String>,
    pub chat_template: Option<String>,
    pub sampling: Sampling,
}

enum Scheme {
    ByteLevel(&'static Splitting),
    SentencePiece,
}

/// About the size of the same tokenizer as a `tokenizer.json`. One of another kind is refused.
pub(super) fn json_bytes(header: &GgufHeader) -> Result<u64, LoadError> {
    let header_bytes = header.bytes.len() as u64;
    Ok(match Scheme::of(header)? {
        Scheme::ByteLevel(_) => header_bytes,
        // Its merges are not in the file.
        Scheme::SentencePiece => 2 * header_bytes,
    })
}

impl Scheme {
    fn of(header: &GgufHeader) -> Result<Self, LoadError> {
        let refusal = |what: &str, name: &str, known: &str| {
            LoadError::Unsupported(format!(
                "the {what} {:?} is not supported (only {known} are); choose the \
                 model's safetensors weights, which come with a tokenizer.json",
                excerpt(name)
            ))
        };
        match header.require("tokenizer.ggml.model")? {
            "llama" => Ok(Self::SentencePiece),
            "gpt2" => {
                let name = header.get("tokenizer.ggml.pre")?.unwrap_or("default");
                (Splitting::named(name).map(Self::ByteLevel))
                    .ok_or_else(|| refusal("pre-tokenizer", name, &Splitting::names()))
            }
            other => Err(refusal("tokenizer", other, "gpt2 and llama")),
        }
    }

    /// For a file that does not say.
    fn usual_id(&self, role: &str) -> Option<usize> {
        let usual = ["unknown", "bos", "eos"].iter().position(|of| *of == role);
        usual.filter(|_| matches!(self, Self::SentencePiece))
    }

    fn usually_adds_start(&self) -> bool {
        match self {
            Self::ByteLevel(splitting) => splitting.is_tiktoken,
            Self::SentencePiece => true,
        }
    }
}

impl Embedded {
    pub(crate) fn read(header: &GgufHeader) -> Result<Self, LoadError> {
        let (scheme, tokens) = (Scheme::of(header)?, Tokens::read(header)?);
        let mut tokenizer = tokens.tokenizer(&scheme)?;
        let id = |role: &str| {
            let key = format!("tokenizer.ggml.{role}_token_id");
            match header.get(&key)?.or(scheme.usual_id(role)) {
                Some(id) if id >= tokens.texts.len() => {
                    Err(header.corrupt(format!("{key} is {id}, which is no token")))
                }
                id => Ok(id.map(|id| id as u32)),
            }
        };
        if let (Some(true), Some(end)) = (header.get("tokenizer.ggml.add_eos_token")?, id("eos")?) {
            let appending = appending(end).map_err(|error| header.corrupt(error.to_string()))?;
            tokenizer.with_post_processor(Some(appending));
        }
        let mut named_tokens = BTreeMap::new();
        for (role, name) in [("bos", "bos_token"), ("eos", "eos_token")] {
            let text = id(role)?.map(|id| tokens.texts[id as usize].to_owned());
            named_tokens.extend(text.map(|text| (name.to_owned(), text)));
        }
        let usual_ends = (USUAL_ENDS
            .iter()
            .filter_map(|end| tokenizer.token_to_id(end)))
        .filter(|&id| tokens.types[id as usize] == CONTROL);
        let stated_ends = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten();
        let adds_start = header.get("tokenizer.ggml.add_bos_token")?;
        Ok(Self {
            start_token: id("bos")?.filter(|_| adds_start.unwrap_or(scheme.usually_adds_start())),
            end_tokens: stated_ends.chain(usual_ends).collect(),
            named_tokens,
            chat_template: (header.get::<&str>("tokenizer.chat_template")?).map(str::to_owned),
            sampling: header.sampling()?,
            tokenizer,
        })
    }
}

struct Tokens<'a> {
    header: &'a GgufHeader,
    texts: Vec<&'a str>,
    types: Vec<usize>,
}

impl<'a> Tokens<'a> {
    fn read(header: &'a GgufHeader) -> Result<Self, LoadError> {
        let texts: Vec<&str> = header.array(TOKENS, Config::MAX_VOCAB)?;
        let mut types = if header.values.contains_key(TOKEN_TYPES) {
            one_for_each(header, TOKEN_TYPES, texts.len())?
        } else {
            vec![NORMAL; texts.len()]
        };
        // Some files give a chat's markers the type of a word, which a message could then spell.
        // `</s>` does not count by its text, since to Gemma it is an HTML tag.
        let end: Option<usize> = header.get("tokenizer.ggml.eos_token_id")?;
        for (id, (text, kind)) in texts.iter().zip(&mut types).enumerate() {
            let is_marker = text.starts_with("<|") && text.ends_with("|>") || end == Some(id);
            if *kind == USER_DEFINED && is_marker || GEMMA_MARKERS.contains(text) {
                *kind = CONTROL;
            }
        }
        Ok(Self {
            header,
            texts,
            types,
        })
    }

    fn tokenizer(&self, scheme: &Scheme) -> Result<Tokenizer, LoadError> {
        let header = self.header;
        let mut vocab = Vocab::with_capacity(self.texts.len());
        let used = self.typed().filter(|&(_, _, kind)| kind != UNUSED);
        vocab.extend(used.map(|(id, text, _)| (text.to_owned(), id)));
        let built = match scheme {
            Scheme::ByteLevel(splitting) => byte_level(vocab, self.listed_merges()?, splitting),
            Scheme::SentencePiece => {
                let merges = self.scored_merges(&vocab)?;
                let unknown = self.typed().find(|&(_, _, kind)| kind == UNKNOWN);
                let adds_space = header.get("tokenizer.ggml.add_space_prefix")?;
                let (unknown, adds_space) =
                    (unknown.map(|token| token.1), adds_space != Some(false));
                sentence_piece(vocab, merges, unknown, adds_space)
            }
        };
        let added = (self.typed())
            .filter(|&(_, _, kind)| matches!(kind, UNKNOWN | CONTROL | USER_DEFINED))
            .map(|(_, text, kind)| AddedToken::from(text, kind != USER_DEFINED).normalized(false));
        (built.and_then(|mut tokenizer| tokenizer.add_tokens(added).map(|_| tokenizer))).map_err(
            |error| {
                header.corrupt(format!(
                    "in its tokenizer, {:?}",
                    excerpt(&error.to_string())
                ))
            },
        )
    }

    fn typed(&self) -> impl Iterator<Item = (u32, &'a str, usize)> {
        let tokens = (0..).zip(self.texts.iter().zip(&self.types));
        tokens.map(|(id, (&text, &kind))| (id, text, kind))
    }

    fn listed_merges(&self) -> Result<Merges, LoadError> {
        let used = self.typed().filter(|&(_, _, kind)| kind != UNUSED);
        let longest = used.map(|(_, text, _)| text.len()).max().unwrap_or(0);
        let pair = |merge: &str| {
            // The library panics on a merge that is longer than every token.
            let pair = merge.split_once(' ').filter(|_| merge.len() <= longest + 1);
            let problem = || format!("its merge {:?} makes no token", excerpt(merge));
            (pair.map(|(left, right)| (left.to_owned(), right.to_owned())))
                .ok_or_else(|| self.header.corrupt(problem()))
        };
        let merges: Vec<&str> = self.header.array("tokenizer.ggml.merges", MAX_MERGES)?;
        merges.into_iter().map(pair).collect()
    }

    /// `SentencePiece` joins whichever neighbours make the piece with the highest score.
    fn scored_merges(&self, vocab: &Vocab) -> Result<Merges, LoadError> {
        let scores: Vec<f32> =
            one_for_each(self.header, "tokenizer.ggml.scores", self.texts.len())?;
        let (mut merges, mut merge_bytes) = (Vec::new(), 0);
        let max_merge_bytes = MAX_MERGE_GROWTH * self.header.bytes.len();
        for (id, piece, _) in self.typed().filter(|&(_, _, kind)| kind == NORMAL) {
            if piece.len() > MAX_PIECE_BYTES || merge_bytes > max_merge_bytes {
                return Err(self.header.corrupt(format!(
                    "its tokens are over the limit of {MAX_PIECE_BYTES} bytes each, or their \
                     merges take over {MAX_MERGE_GROWTH} times the size of its header"
                )));
            }
            // Where one piece can be made in several ways, the leftmost grows first.
            let halves = piece.char_indices().rev().map(|(at, _)| piece.split_at(at));
            let known = halves.filter(|&(left, right)| {
                !left.is_empty() && vocab.contains_key(left) && vocab.contains_key(right)
            });
            for halves in known {
                merges.push((scores[id as usize], halves));
                merge_bytes += piece.len() + MERGE_BYTES;
            }
        }
        merges.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        let owned = |(_, (left, right)): (f32, (&str, &str))| (left.to_owned(), right.to_owned());
        Ok(merges.into_iter().map(owned).collect())
    }
}

fn one_for_each<'a, T: Item<'a>>(
    header: &'a GgufHeader,
    key: &str,
    tokens: usize,
) -> Result<Vec<T>, LoadError> {
    match header.length(key)? {
        length if length == tokens => header.array(key, tokens),
        length => Err(header.corrupt(format!("{key} has {length} items for {tokens} tokens"))),
    }
}

/// Ends each text with a token, as the `tokenizer.json` that the file was made from does.
fn appending(end: u32) -> tokenizers::Result<TemplateProcessing> {
    let mut template = TemplateProcessing::builder();
    template
        .try_single("$A end")?
        .special_tokens(vec![("end", end)]);
    Ok(template.build()?)
}

fn byte_level(
    vocab: Vocab,
    merges: Merges,
    splitting: &Splitting,
) -> tokenizers::Result<Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, merges);
    let mut tokenizer = Tokenizer::new(model.ignore_merges(splitting.is_tiktoken).build()?);
    let bytes = ByteLevel::new(false, false, false);
    let mut steps = Vec::new();
    for &pattern in splitting.patterns {
        let pattern = SplitPattern::Regex(pattern.to_owned());
        steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
    }
    steps.push(bytes.into());
    tokenizer
        .with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(steps)))
        .with_decoder(Some(bytes));
    Ok(tokenizer)
}

fn sentence_piece(
    vocab: Vocab,
    merges: Merges,
    unknown: Option<&str>,
    adds_space: bool,
) -> tokenizers::Result<Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(vocab, merges);
    if let Some(unknown) = unknown {
        model = model.unk_token(unknown.to_owned());
    }
    let mut tokenizer = Tokenizer::new(model.byte_fallback(true).build()?);
    let mut encoding = vec![Replace::new(" ", SPACE)?.into()];
    let mut decoding = vec![
        Replace::new(SPACE, " ")?.into(),
        ByteFallback::new().into(),
        Fuse::new().into(),
    ];
    if adds_space {
        encoding.push(Prepend::new(SPACE.to_owned()).into());
        decoding.push(Strip::new(' ', 1, 0).into());
    }
    tokenizer
        .with_normalizer(Some(normalizers::Sequence::new(encoding)))?
        .with_decoder(Some(decoders::sequence::Sequence::new(decoding)));
    Ok(tokenizer)
}
