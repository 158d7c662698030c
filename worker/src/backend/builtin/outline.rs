//! Reads the config and the tensors' headers of a model or an adapter, and none of the weights.

use warmset_engine::{AdapterOutline, GgufHeader, Header, Outline, check_config};
use warmset_hub::{Fetch, Files, ModelError, RemoteFile};
use warmset_inference::files::TOKENIZER_FILE;

pub fn of_model(files: &mut Files) -> Result<Outline, ModelError> {
    files.inspect(|path| Outline::read(path), of_remote_model)
}

pub fn of_adapter(files: &mut Files, model: &Outline) -> Result<AdapterOutline, ModelError> {
    let remote = |fetch: &Fetch| {
        let [config, weights] = fetch.adapter_files()?;
        let (config, header) = (fetch.read(&config)?, header(fetch, &weights)?);
        Ok(AdapterOutline::of_safetensors(model, &config, &header)?)
    };
    files.inspect(|path| AdapterOutline::read(model, path), remote)
}

fn of_remote_model(fetch: &Fetch) -> Result<Outline, ModelError> {
    if let Some(parts) = fetch.gguf()? {
        let read = |file: &RemoteFile| {
            GgufHeader::read(&file.name, file.size_bytes, |bytes| fetch.part(file, bytes))
        };
        let mut header = read(&parts[0])?;
        for part in &parts[1..] {
            header.append(read(part)?)?;
        }
        return Ok(Outline::of_gguf(&header)?);
    }
    let config = fetch.config()?;
    check_config(&config)?;
    let (weights, tokenizer) = (fetch.weight_files()?, fetch.required(TOKENIZER_FILE)?);
    let headers = weights.iter().map(|file| header(fetch, file));
    let headers: Vec<_> = headers.collect::<Result<_, _>>()?;
    Outline::of_safetensors(&config, &headers, tokenizer.size_bytes)?
        .with_modules(|name| fetch.read_optional(name))
}

fn header(fetch: &Fetch, file: &RemoteFile) -> Result<Header, ModelError> {
    Header::read(&file.name, file.size_bytes, |bytes| fetch.part(file, bytes))
}
