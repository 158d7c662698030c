//! The endpoints that a line may name. No other path of a server can be reached from an input.

use serde_json::{Value, json};
use warmset_core::Workload;
use warmset_openai::Rejection;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Embeddings,
    Rerank,
    Images,
    Videos,
}

impl Api {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Embeddings => "/v1/embeddings",
            Self::Rerank => "/v1/rerank",
            Self::Images => "/v1/images/generations",
            Self::Videos => "/v1/videos",
        }
    }

    pub(super) fn find(workload: Workload, url: &str) -> Result<Self, Rejection> {
        let apis: &[Self] = match workload {
            Workload::LlmInference => {
                &[Self::Chat, Self::Completions, Self::Responses, Self::Rerank]
            }
            Workload::Embedding => &[Self::Embeddings, Self::Rerank],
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

    pub(super) fn generates_text(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Responses)
    }

    /// The field that holds the token limit.
    pub(super) fn limit_field(self) -> &'static str {
        match self {
            Self::Responses => "max_output_tokens",
            _ => "max_tokens",
        }
    }

    /// The cheapest request. There is no cheap image or video.
    pub(super) fn probe_body(self) -> Option<Value> {
        Some(match self {
            Self::Chat => json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
            Self::Completions => json!({"prompt": "Hi", "max_tokens": 1}),
            Self::Responses => json!({"input": "Hi", "max_output_tokens": 1, "store": false}),
            Self::Embeddings => json!({"input": "Hi"}),
            Self::Rerank => json!({"query": "Hi", "documents": ["Hi"]}),
            Self::Images | Self::Videos => return None,
        })
    }
}
