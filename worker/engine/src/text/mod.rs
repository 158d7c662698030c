//! Between text and tokens, with the model's own tokenizer and chat template.

mod chat;
mod echo;
mod passage;
mod settings;
mod stops;
mod template;
#[cfg(test)]
mod tests;
mod transcript;
mod vocabulary;
mod windows;

use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use aho_corasick::AhoCorasick;
use tokenizers::Tokenizer;
use warmset_inference::files::{self, TOKENIZER_FILE};

use self::settings::Settings;
use self::template::ChatTemplate;
use self::vocabulary::Spelling;
use crate::gguf::{Embedded, GgufHeader};
use crate::model::config::Config;
use crate::{LoadError, RequestError, Sampling};

pub(crate) use chat::Chat;
pub(crate) use echo::character_offsets;
pub(crate) use stops::{Stops, TokenBytes};
pub(crate) use transcript::Transcript;

#[derive(Clone)]
pub(crate) struct Codec {
    /// Written only to change, for one text, how it reads special tokens.
    tokenizer: Arc<RwLock<Tokenizer>>,
    /// `None` if a token's bytes depend on its neighbours.
    spelling: Option<Spelling>,
    template: ChatTemplate,
    /// In order of id.
    special_tokens: Vec<(u32, String)>,
    /// Finds their names in a text.
    special_names: AhoCorasick,
    /// The tokens before and after a text, where `tokenizer_config.json` overrules the tokenizer.
    stated_enclosing: [Option<Vec<u32>>; 2],
    /// For a tokenizer that does not add its own.
    start_token: Option<u32>,
    end_tokens: Vec<u32>,
    vocab: usize,
    sampling: Sampling,
}

impl Codec {
    pub(crate) fn load(files: &TextFiles, config: &Config) -> Result<Self, LoadError> {
        match files {
            TextFiles::Folder(folder) => Self::of_folder(folder, config),
            TextFiles::Gguf(header) => Ok(Self::embedded(Embedded::read(header)?, config.vocab)),
        }
    }

    pub(crate) fn embedded(text: Embedded, vocab: usize) -> Self {
        let template = ChatTemplate::new(text.chat_template, text.named_tokens);
        Self {
            start_token: text.start_token,
            sampling: text.sampling,
            ..Self::new(text.tokenizer, template, text.end_tokens, vocab)
        }
    }

    fn of_folder(folder: &Path, config: &Config) -> Result<Self, LoadError> {
        let corrupt = |error| LoadError::corrupt(TOKENIZER_FILE, error);
        let mut tokenizer: Tokenizer = files::read_text(folder, TOKENIZER_FILE)?
            .parse()
            .map_err(corrupt)?;
        // Left over from training, these would silently cut or pad a prompt.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(corrupt)?;
        if let Some(encoder) = config.encoder() {
            encoder.tokenizer.apply(&mut tokenizer).map_err(corrupt)?;
        }

        let settings = Settings::read(folder)?;
        let stated = config
            .decoder()
            .map(|decoder| decoder.end_tokens.as_slice());
        let end_tokens = [stated.unwrap_or_default(), &settings.end_tokens(&tokenizer)].concat();
        let stated_enclosing = settings.enclosing(&tokenizer);
        let template = ChatTemplate::new(settings.chat_template, settings.named_tokens);
        Ok(Self {
            stated_enclosing,
            sampling: Sampling::of_folder(folder)?,
            ..Self::new(tokenizer, template, end_tokens, config.vocab)
        })
    }

    fn new(
        tokenizer: Tokenizer,
        template: ChatTemplate,
        end_tokens: Vec<u32>,
        vocab: usize,
    ) -> Self {
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let special = added.filter(|(_, token)| token.special);
        let mut special_tokens: Vec<_> = special.map(|(id, token)| (id, token.content)).collect();
        special_tokens.sort_unstable();
        let names = special_tokens.iter().map(|(_, name)| name);
        Self {
            special_names: AhoCorasick::new(names)
                .expect("a tokenizer's file is far too small to overflow it"),
            special_tokens,
            stated_enclosing: [None, None],
            spelling: Spelling::of_tokenizer(&tokenizer),
            tokenizer: Arc::new(RwLock::new(tokenizer)),
            template,
            start_token: None,
            end_tokens,
            vocab,
            sampling: Sampling::default(),
        }
    }

    /// This codec with the chat template and the end tokens that were saved with the adapter in
    /// `folder`. `None` if they change nothing. Its `add_eos_token` and the like were for training.
    pub(crate) fn for_adapter(&self, folder: &Path) -> Result<Option<Self>, LoadError> {
        let settings = Settings::read(folder)?;
        if let Some(name) = settings.unknown_token(&self.tokenizer()) {
            return Err(LoadError::Unsupported(format!(
                "the {name} in its tokenizer's settings is not in the base model's vocabulary; merge \
                 it into its base with PEFT's merge_and_unload, and run that with its own tokenizer"
            )));
        }
        let mut new_ends = settings.end_tokens(&self.tokenizer());
        new_ends.retain(|&token| !self.is_end(token));
        let template = (self.template).overridden(settings.chat_template, settings.named_tokens);
        if template.is_none() && new_ends.is_empty() {
            return Ok(None);
        }
        let mut codec = self.clone();
        codec.template = template.unwrap_or(codec.template);
        codec.end_tokens.extend(new_ends);
        Ok(Some(codec))
    }

    pub(crate) fn sampling(&self) -> Sampling {
        self.sampling
    }

    pub(crate) fn vocab(&self) -> usize {
        self.vocab
    }

    /// A text that is longer than the context may be refused here, before all of it is tokenised.
    pub(crate) fn encode_text(
        &self,
        text: &str,
        context_length: usize,
    ) -> Result<Vec<u32>, RequestError> {
        let tokenizer = self.tokenizer();
        let [before, after] = self.enclosing(&tokenizer).ok_or_else(unencodable)?;
        let own = windows::ids(&tokenizer, text, context_length).ok_or_else(unencodable)?;
        self.started([before, own, after].concat(), text, context_length)
    }

    /// The tokens that go before and after every text.
    fn enclosing(&self, tokenizer: &Tokenizer) -> Option<[Vec<u32>; 2]> {
        let [before, after] = windows::enclosing(tokenizer)?;
        let [stated_before, stated_after] = self.stated_enclosing.clone();
        Some([
            stated_before.unwrap_or(before),
            stated_after.unwrap_or(after),
        ])
    }

    /// Some templates in GGUF files write the start token, and others count on its being added.
    fn started(
        &self,
        mut tokens: Vec<u32>,
        text: &str,
        context_length: usize,
    ) -> Result<Vec<u32>, RequestError> {
        if tokens.len() > context_length && !windows::is_read_whole(text, context_length) {
            return Err(RequestError::PromptTooLarge { context_length });
        }
        if let Some(start) = self
            .start_token
            .filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
        Ok(tokens)
    }

    pub(crate) fn check_prompt(&self, tokens: &[u32]) -> Result<(), RequestError> {
        if tokens.is_empty() {
            return Err(invalid_prompt(
                "is empty; give the model something to continue",
            ));
        }
        if tokens.iter().any(|&token| token as usize >= self.vocab) {
            let vocab = self.vocab;
            return Err(invalid_prompt(format!(
                "has a token outside the model's {vocab}"
            )));
        }
        Ok(())
    }

    fn tokenizer(&self) -> RwLockReadGuard<'_, Tokenizer> {
        (self.tokenizer.read()).unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_end(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    pub(crate) fn is_special(&self, token: u32) -> bool {
        (self
            .special_tokens
            .binary_search_by_key(&token, |&(id, _)| id))
        .is_ok()
    }

    /// `text` as an answer would show it, which is without the names of special tokens.
    pub(crate) fn without_special(&self, text: &str) -> String {
        let mut shown = String::new();
        (self.special_names).replace_all_with(text, &mut shown, |_, _, _| true);
        shown
    }

    /// Without special tokens. Bytes that are not yet a whole character read as U+FFFD.
    pub(crate) fn decode(&self, tokens: &[u32]) -> String {
        self.tokenizer().decode(tokens, true).unwrap_or_default()
    }

    pub(crate) fn decode_with_special(&self, tokens: &[u32]) -> String {
        self.tokenizer().decode(tokens, false).unwrap_or_default()
    }

    /// A token's text inside a sentence. Some tokenizers drop the space that a text starts with,
    /// so the token is read after a copy of itself.
    pub(crate) fn token_text(&self, token: u32) -> String {
        let once = self.decode_with_special(&[token]);
        let twice = self.decode_with_special(&[token, token]);
        twice
            .strip_prefix(&once)
            .map_or(once.clone(), str::to_owned)
    }
}

fn unencodable() -> RequestError {
    invalid_prompt("has text that the model's tokenizer cannot encode")
}

fn invalid_prompt(message: impl Into<String>) -> RequestError {
    RequestError::Invalid {
        param: "prompt",
        message: message.into(),
    }
}

/// Where a model's tokenizer and chat template are.
pub(crate) enum TextFiles<'a> {
    Folder(&'a Path),
    Gguf(GgufHeader),
}

impl TextFiles<'_> {
    /// Reads the tokenizer while `work` reads the weights: for a small model it takes as long.
    pub(crate) fn codec_beside<T>(
        &self,
        config: &Config,
        work: impl FnOnce() -> Result<T, LoadError>,
    ) -> Result<(T, Codec), LoadError> {
        let (outcome, codec) = std::thread::scope(|scope| {
            let codec = scope.spawn(|| Codec::load(self, config));
            (work(), codec.join())
        });
        // The tokenizers library panics on some malformed files.
        let unreadable = |_| {
            Err(LoadError::corrupt(
                self.tokenizer_file(),
                "it cannot be parsed",
            ))
        };
        let codec = codec.unwrap_or_else(unreadable)?;
        Ok((outcome?, codec))
    }

    pub(crate) fn tokenizer_file(&self) -> &str {
        match self {
            Self::Folder(_) => TOKENIZER_FILE,
            Self::Gguf(header) => header.name(),
        }
    }
}
