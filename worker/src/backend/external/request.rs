//! A request to a server, and its response.

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Map, Value, json};
use warmset_batch::{Attachment, Tally};
use warmset_core::{Parameters, Runtime, Workload};
use warmset_engine::Sampling;
use warmset_openai::{Envelope, Rejection};

use super::launch::{Launch, SERVED_NAME};
use crate::backend::interface::{Answer, inline_defaults};
use crate::task::RequestOptions;

pub type Body = Map<String, Value>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Images,
    Videos,
}

/// Its body is kept as text, because a tree of small values takes dozens of times as much memory.
#[derive(Clone)]
pub struct Request {
    pub api: Api,
    pub body: Bytes,
    /// The same body with a request for server-sent events, if the answer is to be streamed.
    pub streaming_body: Option<Bytes>,
    pub time_limit: Duration,
}

pub struct Response {
    pub body: Body,
    /// Its images in order, or its video. They have been taken out of the body.
    pub files: Vec<Attachment>,
}

impl Api {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Images => "/v1/images/generations",
            Self::Videos => "/v1/videos",
        }
    }

    fn find(workload: Workload, url: &str) -> Result<Self, Rejection> {
        let apis: &[Self] = match workload {
            Workload::LlmInference => &[Self::Chat, Self::Completions],
            Workload::Embedding => &[Self::Embeddings],
            Workload::ImageGeneration => &[Self::Images],
            Workload::VideoGeneration => &[Self::Videos],
        };
        (apis.iter().copied().find(|api| api.path() == url)).ok_or_else(|| {
            let paths: Vec<_> = apis.iter().map(|api| format!("{:?}", api.path())).collect();
            let paths = paths.join(" or ");
            let message = format!("'url' must be {paths}, as the job's workload is {workload}");
            Rejection::line("invalid_url", message)
        })
    }
}

impl Request {
    /// A request's own values win over the job's, and the job's over the model's. Fields that the
    /// worker does not know are left for the server to judge.
    pub fn new(
        line: Envelope,
        options: &RequestOptions,
        launch: &Launch,
    ) -> Result<Self, Rejection> {
        let (url, body) = line.into_request()?;
        let (api, mut body) = (Api::find(options.workload, &url)?, body?);
        // A null means the same as no field, and the worker decides whether to stream.
        body.retain(|name, it| !it.is_null() && !matches!(&**name, "stream" | "stream_options"));
        let is_text = matches!(api, Api::Chat | Api::Completions);
        if is_text {
            add_job_defaults(&mut body, &options.parameters);
            if let Some((temperature, max_tokens)) = inline_defaults(options, launch.sampling) {
                body.entry("max_tokens").or_insert(json!(max_tokens));
                body.entry("temperature").or_insert(json!(temperature));
            }
            add_model_defaults(&mut body, launch.sampling, &launch.runtime);
        } else if api == Api::Images {
            // A URL would point into the pod.
            body.insert("response_format".into(), json!("b64_json"));
        }
        adapt_to_runtime(&mut body, &launch.runtime)?;
        let time_limit = options.time_limit.unwrap_or(Duration::MAX);
        let is_streamed = is_text && options.is_inline;
        Ok(Self::encode(api, body.into(), is_streamed, time_limit))
    }

    /// The cheapest request to `api`. There is no cheap image or video.
    pub fn probe(api: Api) -> Option<Self> {
        let body = match api {
            Api::Chat => json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
            Api::Completions => json!({"prompt": "Hi", "max_tokens": 1}),
            Api::Embeddings => json!({"input": "Hi"}),
            Api::Images | Api::Videos => return None,
        };
        Some(Self::encode(api, body, false, Duration::MAX))
    }

    fn encode(api: Api, mut body: Value, is_streamed: bool, time_limit: Duration) -> Self {
        body["model"] = json!(SERVED_NAME);
        Self {
            api,
            body: body.to_string().into(),
            streaming_body: is_streamed.then(|| {
                body["stream"] = json!(true);
                body["stream_options"] = json!({"include_usage": true});
                body.to_string().into()
            }),
            time_limit,
        }
    }
}

impl Response {
    pub fn into_answer(self) -> Answer {
        const COUNTS: [&str; 2] = ["prompt_tokens", "completion_tokens"];
        let Self { mut body, files } = self;
        let [read, written] = COUNTS.map(|name| body.get("usage")?.get(name)?.as_u64());
        // These counts are parsed again when the line is read back, so only numbers may stay.
        match body.get_mut("usage") {
            Some(Value::Object(usage)) => {
                usage.retain(|name, it| it.is_u64() || !COUNTS.contains(&&**name));
            }
            _ => drop(body.shift_remove("usage")),
        }
        let file_bytes: usize = files.iter().map(|file| file.bytes.len()).sum();
        Answer {
            tally: Tally::answer(read.unwrap_or(0), written.unwrap_or(0)),
            bytes: serde_json::to_vec(&body).map_or(0, |bytes| bytes.len()) + file_bytes,
            render: Box::new(move |recipient, model, urls| {
                body.insert("model".into(), json!(model.name));
                body.insert("system_fingerprint".into(), json!(model.revision));
                for (index, url) in urls.iter().enumerate() {
                    // Images are listed in `data`. A video is the whole response.
                    let image = body.get_mut("data").and_then(|data| data.get_mut(index));
                    match image.and_then(Value::as_object_mut) {
                        Some(image) => image.insert("url".into(), json!(url)),
                        None => body.insert("url".into(), json!(url)),
                    };
                }
                recipient.relay(&body)
            }),
            files,
        }
    }
}

fn add_job_defaults(body: &mut Body, defaults: &Parameters) {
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

fn add_model_defaults(body: &mut Body, model: Sampling, runtime: &Runtime) {
    let has_cuts = (["top_p", "top_k", "min_p"].iter()).any(|&name| body.contains_key(name));
    for (name, value) in [
        ("temperature", json!(model.temperature_for(has_cuts))),
        ("top_p", json!(model.top_p)),
        // Servers differ on which number turns it off.
        ("top_k", json!(model.top_k.filter(|&count| count > 0))),
        ("min_p", json!(model.min_p)),
        ("repetition_penalty", json!(model.repetition_penalty)),
    ] {
        if !value.is_null() && runtime.supports(name) {
            body.entry(name).or_insert(value);
        }
    }
}

/// Rejects the fields that the server would ignore, and renames the roles that it does not know.
fn adapt_to_runtime(body: &mut Body, runtime: &Runtime) -> Result<(), Rejection> {
    let is_set = |name: &&String| body.get(*name).is_some_and(|it| !is_neutral(name, it));
    if let Some(name) = runtime.unsupported_fields.iter().find(is_set).cloned() {
        let problem =
            "would be ignored by this runtime's server; remove it, or use another runtime";
        return Err(Rejection::param("unsupported_parameter", name, problem));
    }
    let messages = body.get_mut("messages").and_then(Value::as_array_mut);
    for role in (messages.into_iter().flatten()).filter_map(|message| message.get_mut("role")) {
        if let Some(alias) = role.as_str().and_then(|it| runtime.role_aliases.get(it)) {
            *role = json!(alias);
        }
    }
    Ok(())
}

/// Whether the field asks for what a server does without it.
fn is_neutral(name: &str, value: &Value) -> bool {
    match name {
        "best_of" | "n" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "min_tokens" => value.as_u64() == Some(0),
        _ => value.as_bool() == Some(false) || value.as_str() == Some(""),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::backend::external::launch::tests::launch;

    #[test]
    fn a_lines_own_values_win_and_what_only_the_server_knows_is_passed_on() {
        let defaults = json!({"system": "Be brief.", "maxTokens": 9, "seed": 1, "topP": 0.5});
        let options = RequestOptions {
            workload: Workload::LlmInference,
            parameters: serde_json::from_value(defaults).unwrap(),
            is_inline: false,
            date: SystemTime::UNIX_EPOCH,
            time_limit: None,
            batch_job: None,
        };
        let body = json!({
            "messages": [{"role": "user", "content": "Hi"}],
            "max_completion_tokens": 3, "seed": 2, "top_p": null, "stream": true, "top_k": 4,
        });
        let line = Envelope::of(json!({"url": Api::Chat.path(), "body": body})).unwrap();
        let request = Request::new(line, &options, &launch("server")).unwrap();
        let expected = json!({
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            "max_completion_tokens": 3, "seed": 2, "top_p": 0.5, "top_k": 4, "model": "model",
        });
        assert_eq!(
            serde_json::from_slice::<Value>(&request.body).unwrap(),
            expected
        );
    }
}
