//! A request to a server, and what comes of it.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Map, Value, json};
use warmset_batch::Attachment;
use warmset_core::{Parameters, Runtime, Workload};
use warmset_engine::Sampling;
use warmset_openai::{Rejection, sampling_of_job};

use super::launch::SERVED_NAME;

/// Is given each piece of an answer's text as it comes.
pub type OnText = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Images,
    Videos,
}

/// A request that may still be edited.
pub struct Draft {
    api: Api,
    body: Map<String, Value>,
    on_text: Option<OnText>,
}

/// A request that is ready to send. Its body is kept as text, since a tree of small values takes
/// dozens of times as much memory.
#[derive(Clone)]
pub struct Call {
    pub api: Api,
    pub body: Bytes,
    /// The body that asks for a stream, and where that stream's text goes.
    pub streamed: Option<(Bytes, OnText)>,
}

pub struct Ended {
    pub id: u64,
    pub outcome: Result<Answer, Refusal>,
}

pub struct Answer {
    pub body: Map<String, Value>,
    /// Taken out of the body: its images in order, or its video.
    pub files: Vec<Attachment>,
}

/// Why one request has no answer, though the server answers others.
#[derive(Debug)]
pub enum Refusal {
    /// The server's own words, which may quote the request.
    Said {
        status: u16,
        code: Option<String>,
        param: Option<String>,
        message: String,
    },
    /// Each try went so. This reads on from "the server".
    Failed(String),
    TimedOut,
}

impl Api {
    fn of(workload: Workload) -> &'static [Self] {
        match workload {
            Workload::LlmInference => &[Self::Chat, Self::Completions],
            Workload::Embedding => &[Self::Embeddings],
            Workload::ImageGeneration => &[Self::Images],
            Workload::VideoGeneration => &[Self::Videos],
        }
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Images => "/v1/images/generations",
            Self::Videos => "/v1/videos",
        }
    }
}

impl Draft {
    /// A line's own values win over the job's. The server judges all that is left as it is.
    pub fn of_line(
        workload: Workload,
        url: &str,
        mut body: Map<String, Value>,
        defaults: &Parameters,
    ) -> Result<Self, Rejection> {
        let apis = Api::of(workload);
        let api = *apis.iter().find(|api| api.path() == url).ok_or_else(|| {
            let paths: Vec<_> = apis.iter().map(|api| format!("{:?}", api.path())).collect();
            let paths = paths.join(" or ");
            let message = format!("'url' must be {paths}, as the job's workload is {workload}");
            Rejection::line("invalid_url", message)
        })?;
        // A null is the same as no field, and a line of output cannot be streamed.
        body.retain(|name, value| {
            !value.is_null() && !matches!(&**name, "stream" | "stream_options")
        });
        match api {
            Api::Chat | Api::Completions => apply_defaults(&mut body, defaults),
            // A link would lead into the pod.
            Api::Images => drop(body.insert("response_format".into(), json!("b64_json"))),
            Api::Embeddings | Api::Videos => {}
        }
        let on_text = None;
        Ok(Self { api, body, on_text })
    }

    pub fn of_prompt(
        workload: Workload,
        prompt: &str,
        parameters: &Parameters,
        model: Sampling,
        on_text: OnText,
    ) -> Self {
        if workload == Workload::Embedding {
            return Self::plain(Api::Embeddings, [("input", json!(prompt))]);
        }
        let messages = json!([{"role": "user", "content": prompt}]);
        let mut call = Self::plain(Api::Chat, [("messages", messages)]);
        apply_defaults(&mut call.body, parameters);
        let max_tokens = model.shorten(Parameters::DEFAULT_MAX_TOKENS as usize);
        let temperature = sampling_of_job(parameters)
            .or(model)
            .temperature_or_greedy();
        call.body.entry("max_tokens").or_insert(json!(max_tokens));
        call.body.entry("temperature").or_insert(json!(temperature));
        call.on_text = Some(on_text);
        call
    }

    /// Refuses what the runtime's server would ignore, renames the roles that it does not know, and
    /// fills the gaps with what the model recommends.
    pub fn for_runtime(mut self, runtime: &Runtime, model: Sampling) -> Result<Call, Rejection> {
        let is_set =
            |name: &&String| (self.body.get(*name)).is_some_and(|it| !is_neutral(name, it));
        if let Some(name) = runtime.unsupported_fields.iter().find(is_set) {
            let complaint =
                "would be ignored by this runtime's server; remove it, or use another runtime";
            return Err(Rejection::param(
                "unsupported_parameter",
                name.clone(),
                complaint,
            ));
        }
        let messages = self.body.get_mut("messages").and_then(Value::as_array_mut);
        for role in (messages.into_iter().flatten()).filter_map(|message| message.get_mut("role")) {
            if let Some(alias) = role
                .as_str()
                .and_then(|name| runtime.role_aliases.get(name))
            {
                *role = json!(alias);
            }
        }
        let has_cuts = (["top_p", "top_k", "min_p"].iter()).any(|&it| self.body.contains_key(it));
        let recommended = [
            ("temperature", json!(model.temperature_for(has_cuts))),
            ("top_p", json!(model.top_p)),
            // Servers differ on which number turns it off.
            ("top_k", json!(model.top_k.filter(|&count| count > 0))),
            ("min_p", json!(model.min_p)),
            ("repetition_penalty", json!(model.repetition_penalty)),
        ];
        let generates = matches!(self.api, Api::Chat | Api::Completions);
        for (name, value) in recommended {
            if generates && !value.is_null() && runtime.supports(name) {
                self.body.entry(name).or_insert(value);
            }
        }
        Ok(self.finish())
    }

    fn finish(self) -> Call {
        let (api, mut body) = (self.api, Value::Object(self.body));
        body["model"] = json!(SERVED_NAME);
        let whole = body.to_string().into();
        let streamed = self.on_text.map(|on_text| {
            body["stream"] = json!(true);
            body["stream_options"] = json!({"include_usage": true});
            (body.to_string().into(), on_text)
        });
        Call {
            api,
            body: whole,
            streamed,
        }
    }

    /// The cheapest request of the same kind. An image or a video has none that is cheap.
    pub(super) fn simplest(api: Api) -> Option<Call> {
        let one_token = ("max_tokens", json!(1));
        let messages = ("messages", json!([{"role": "user", "content": "Hi"}]));
        let draft = match api {
            Api::Chat => Self::plain(api, [messages, one_token]),
            Api::Completions => Self::plain(api, [("prompt", json!("Hi")), one_token]),
            Api::Embeddings => Self::plain(api, [("input", json!("Hi"))]),
            Api::Images | Api::Videos => return None,
        };
        Some(draft.finish())
    }

    fn plain<const N: usize>(api: Api, fields: [(&str, Value); N]) -> Self {
        let fields = fields.map(|(name, value)| (name.to_owned(), value));
        Self {
            api,
            body: fields.into_iter().collect(),
            on_text: None,
        }
    }
}

impl Answer {
    /// Those that were read, and those that were written.
    pub fn tokens(&self) -> [u64; 2] {
        let count = |name| self.body.get("usage")?.get(name)?.as_u64();
        ["prompt_tokens", "completion_tokens"].map(|name| count(name).unwrap_or(0))
    }
}

/// Whether the field asks for what a server does without it.
fn is_neutral(name: &str, value: &Value) -> bool {
    match name {
        "best_of" | "n" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "min_tokens" => value.as_u64() == Some(0),
        _ => value.as_bool() == Some(false) || value.as_str() == Some(""),
    }
}

fn apply_defaults(body: &mut Map<String, Value>, defaults: &Parameters) {
    let has_limit = body.contains_key("max_completion_tokens");
    for (name, value) in defaults.request_fields() {
        if !(has_limit && name == "max_tokens") {
            body.entry(name).or_insert(value);
        }
    }
    let is_system =
        |message: &Value| matches!(message["role"].as_str(), Some("system" | "developer"));
    if let (Some(system), Some(Value::Array(messages))) =
        (&defaults.system, body.get_mut("messages"))
        && !messages.iter().any(is_system)
    {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_lines_own_values_win_and_what_only_the_server_knows_is_passed_on() {
        let defaults = json!({"system": "Be brief.", "maxTokens": 9, "seed": 1, "topP": 0.5});
        let body = json!({
            "messages": [{"role": "user", "content": "Hi"}],
            "max_completion_tokens": 3, "seed": 2, "top_p": null, "stream": true, "top_k": 4,
        });
        let (body, defaults) = (from_value(body).unwrap(), from_value(defaults).unwrap());
        let call = Draft::of_line(Workload::LlmInference, Api::Chat.path(), body, &defaults);
        let expected = json!({
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            "max_completion_tokens": 3, "seed": 2, "top_p": 0.5, "top_k": 4,
        });
        assert_eq!(Value::Object(call.unwrap().body), expected);
    }
}
