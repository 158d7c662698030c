//! Chooses the parsers with which a server finds tool calls and reasoning in a model's text.

use std::path::Path;

use serde_json::Value;
use warmset_core::{ParserRule, Parsers, Serving};
use warmset_inference::files::{self, CONFIG_FILE, TEMPLATE_FILE, TOKENIZER_CONFIG_FILE};

/// The name with which a job or a rule asks for no parser.
const NONE: &str = "none";
/// A multimodal model's processor keeps the template in one of the first two.
const FILES_WITH_TEMPLATES: [&str; 3] = [
    "chat_template.json",
    "processor_config.json",
    TOKENIZER_CONFIG_FILE,
];
/// Where a multimodal model's config holds that of its language model.
const NESTED_CONFIGS: [&str; 4] = [
    "text_config",
    "llm_config",
    "language_config",
    "thinker_config",
];

/// What the rules look at.
struct Family {
    model_types: Vec<String>,
    template: Option<String>,
}

/// The job's own choice wins over the runtime's rules.
pub fn choose(serving: &Serving, model_path: &Path) -> Parsers {
    let family = Family::read(model_path);
    let first = |name: fn(&Parsers) -> Option<&String>| {
        let mut rules = serving.spec.parsers.iter().filter(|it| family.matches(it));
        rules.find_map(|rule| name(&rule.parsers))
    };
    // A model cannot choose among tools that its template never shows it.
    let shows_tools = (family.template.as_ref()).is_none_or(|text| text.contains("tools"));
    let tools = first(|it| it.tools.as_ref()).filter(|_| shows_tools);
    let reasoning = first(|it| it.reasoning.as_ref());
    let pick = |own: Option<&String>, usual| own.or(usual).filter(|&name| name != NONE).cloned();
    Parsers {
        tools: pick(serving.parsers.tools.as_ref(), tools),
        reasoning: pick(serving.parsers.reasoning.as_ref(), reasoning),
    }
}

/// The folder's chat template. Several named ones are joined.
pub fn chat_template(folder: &Path) -> Option<String> {
    let embedded = |name| match read_json(folder, name).get_mut("chat_template")?.take() {
        Value::String(text) => Some(text),
        Value::Array(named) => Some(
            (named.iter())
                .filter_map(|it| it["template"].as_str())
                .collect(),
        ),
        _ => None,
    };
    let own_file = files::read_optional_text(folder, TEMPLATE_FILE).unwrap_or_default();
    own_file.or_else(|| FILES_WITH_TEMPLATES.into_iter().find_map(embedded))
}

impl Family {
    fn read(folder: &Path) -> Self {
        let config = read_json(folder, CONFIG_FILE);
        let (mut model_types, mut configs) = (Vec::new(), vec![&config]);
        while let Some(config) = configs.pop() {
            model_types.extend(config["model_type"].as_str().map(str::to_owned));
            configs.extend(NESTED_CONFIGS.iter().filter_map(|&name| config.get(name)));
        }
        Self {
            model_types,
            template: chat_template(folder),
        }
    }

    fn matches(&self, rule: &ParserRule) -> bool {
        let is_in_template = |part| (self.template.as_ref()).is_some_and(|it| it.contains(part));
        let is_listed = |name| rule.model_types.contains(name);
        (rule.model_types.is_empty() || self.model_types.iter().any(is_listed))
            && rule.template_contains.as_ref().is_none_or(is_in_template)
    }
}

/// A GGUF file has no such files, and it is for the server to judge a damaged one.
fn read_json(folder: &Path, name: &str) -> Value {
    files::read_json_or_default(folder, name).unwrap_or_default()
}

#[cfg(test)]
mod tests;
