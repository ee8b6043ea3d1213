//! Translates each WGSL file as wgpu does for Metal and Direct3D 12, into NAME.metal and NAME.hlsl beside it.

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use std::{env, error::Error, fs, path::Path, process::ExitCode};

fn translate(path: &Path) -> Result<(), Box<dyn Error>> {
    let source = fs::read_to_string(path)?;
    let module = naga::front::wgsl::parse_str(&source)?;
    let check = |allowed: Capabilities| Validator::new(ValidationFlags::all(), allowed).validate(&module);

    let info = check(msl::supported_capabilities())?;
    let options = msl::Options { lang_version: (2, 3), ..Default::default() }; // macOS 11's
    let (text, translated) = msl::write_string(&module, &info, &options, &Default::default())?;
    translated.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
    fs::write(path.with_extension("metal"), text)?;

    // The compiler that comes with Windows takes shader model 5.1, and wgpu then offers none of these.
    let is_plain = !["enable f16", "subgroup", "4xI8", "4I8"].iter().any(|word| source.contains(word));
    let shader_model = if is_plain { hlsl::ShaderModel::V5_1 } else { hlsl::ShaderModel::V6_4 };
    let (info, mut text) = (check(hlsl::supported_capabilities())?, String::new());
    let (options, pipeline) = (hlsl::Options { shader_model, ..Default::default() }, Default::default());
    let translated = hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None)?;
    translated.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(fs::write(path.with_extension("hlsl"), text)?)
}

fn main() -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for path in env::args().skip(1) {
        if let Err(error) = translate(Path::new(&path)) {
            eprintln!("{path}: {error:?}");
            code = ExitCode::FAILURE;
        }
    }
    code
}
