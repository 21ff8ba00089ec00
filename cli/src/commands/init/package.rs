//! A Python project: `pyproject.toml`, or `setup.py`.

use std::path::Path;

use mlb_fetchers::package_name;
use toml::Value;

use super::compilers::Compilers;
use super::pyproject::Pyproject;
use super::setuptools::Setup;
use super::survey::Survey;
use crate::error::Result;

/// Plugins that ask git for the package's version, each with the variable that overrides it.
const VERSION_PLUGINS: [(&str, &str); 8] = [
    ("setuptools_scm", "SETUPTOOLS_SCM_PRETEND_VERSION"),
    ("hatch_vcs", "SETUPTOOLS_SCM_PRETEND_VERSION"),
    ("flit_scm", "SETUPTOOLS_SCM_PRETEND_VERSION"),
    ("vcs_versioning", "SETUPTOOLS_SCM_PRETEND_VERSION"),
    ("pdm_backend", "PDM_BUILD_SCM_VERSION"),
    ("poetry_dynamic_versioning", "POETRY_DYNAMIC_VERSIONING_BYPASS"),
    ("uv_dynamic_versioning", "UV_DYNAMIC_VERSIONING_BYPASS"),
    ("pbr", "PBR_VERSION"),
];
/// What build backends install only once they run. A step is offline, so these are pinned too.
const BACKEND_HELPERS: [(&str, &[&str]); 4] = [
    ("setuptools", &["wheel"]),
    ("scikit_build", &["cmake", "ninja"]),
    ("scikit_build_core", &["cmake", "ninja"]),
    ("meson_python", &["ninja", "patchelf"]),
];

pub(super) struct Package {
    pub(super) name: Option<String>,
    /// The versions of Python that it allows.
    pub(super) python_range: Option<String>,
    /// Its dependencies as lines of a requirements file, or `None` if only its build can tell them.
    pub(super) dependencies: Option<Vec<String>>,
    /// How to build the wheel. It is `None` for an application, which only lists dependencies.
    pub(super) wheel: Option<Wheel>,
}

pub(super) struct Wheel {
    /// The name that is imported, if the package follows the custom.
    pub(super) module: String,
    pub(super) requires: Vec<String>,
    /// What `setup.py` imports, and expects to find installed.
    pub(super) imports: Vec<&'static str>,
    pub(super) compilers: Option<Compilers>,
    pub(super) version_variable: Option<&'static str>,
    /// The files that start with a byte-order mark, on which Python's build tools fail.
    pub(super) files_with_bom: Vec<&'static str>,
}

impl Package {
    pub(super) fn find(survey: &mut Survey, pyproject: &Pyproject) -> Result<Option<Self>> {
        // Many a pyproject.toml holds only the settings of a linter.
        let is_project = ["project", "build-system", "tool.poetry", "tool.uv.workspace"]
            .iter()
            .any(|key| pyproject.has(key));
        survey.found.extend(is_project.then_some(Pyproject::FILE));
        if survey.find(&["setup.py"]).is_none() && !is_project {
            return Ok(None);
        }
        let setup = Setup::read(survey)?;
        let name = pyproject.text("project.name").or(pyproject.text("tool.poetry.name"));
        let module = package_name(name.unwrap_or_default());
        let range = pyproject
            .text("project.requires-python")
            .or(pyproject.text("tool.poetry.dependencies.python"));
        let has_wheel = makes_wheel(survey, pyproject, &module);
        Ok(Some(Self {
            name: name.map(Into::into),
            python_range: range.map(Into::into).or_else(|| setup.python_range()),
            dependencies: dependencies(pyproject, &setup),
            wheel: has_wheel.then(|| wheel(survey, pyproject, &setup, module)).transpose()?,
        }))
    }

    /// How to build a project that is known to be a package.
    pub(super) fn wheel_of(survey: &Survey, pyproject: &Pyproject, name: &str) -> Result<Wheel> {
        wheel(survey, pyproject, &Setup::read(survey)?, package_name(name))
    }
}

fn makes_wheel(survey: &Survey, pyproject: &Pyproject, module: &str) -> bool {
    let flag = |key: &&str| pyproject.get(key).and_then(Value::as_bool);
    if let Some(is_package) = ["tool.uv.package", "tool.poetry.package-mode"].iter().find_map(flag)
    {
        return is_package;
    }
    let modules = [
        format!("{module}.py"),
        format!("{module}/__init__.py"),
        format!("src/{module}.py"),
        format!("src/{module}/__init__.py"),
    ];
    // uv takes a project without a build system for an application.
    pyproject.has("build-system")
        || !survey.has("uv.lock")
            && (pyproject.has("tool.setuptools")
                || survey.has("setup.py")
                || modules.iter().any(|file| survey.has(file)))
}

fn dependencies(pyproject: &Pyproject, setup: &Setup) -> Option<Vec<String>> {
    if pyproject.has("project") && !pyproject.is_dynamic("dependencies") {
        return Some(pyproject.texts("project.dependencies").unwrap_or_default());
    }
    let files = pyproject
        .texts("tool.setuptools.dynamic.dependencies.file")
        .or_else(|| pyproject.texts("tool.hatch.metadata.hooks.requirements_txt.files"));
    if let Some(files) = files {
        return Some(files.iter().map(|file| format!("-r {file}")).collect());
    }
    let backend = pyproject.text("build-system.build-backend");
    let is_setuptools = backend.is_none_or(|backend| backend.starts_with("setuptools"));
    (is_setuptools && !pyproject.has("tool.poetry"))
        .then(|| setup.requirements("install_requires"))
        .flatten()
}

fn wheel(survey: &Survey, pyproject: &Pyproject, setup: &Setup, module: String) -> Result<Wheel> {
    let declared = pyproject.texts("build-system.requires");
    let mut requires = declared.unwrap_or_else(|| vec!["setuptools".into()]);
    requires.extend(setup.requirements("setup_requires").unwrap_or_default());
    let mut names: Vec<_> = requires.iter().map(|line| package_name(line)).collect();
    let is_undeclared = |name: &&str| !names.contains(&package_name(name));
    let imports: Vec<_> = setup.imported_packages().filter(is_undeclared).collect();
    names.extend(imports.iter().map(|name| package_name(name)));
    // scikit-build-core asks for this plugin only once it runs.
    let provider = pyproject.text("tool.scikit-build.metadata.version.provider");
    if provider.is_some_and(|provider| provider.ends_with(".setuptools_scm")) {
        requires.push("setuptools-scm".into());
        names.push("setuptools_scm".into());
    }
    let uses = |name: &str| names.iter().any(|used| used == name);

    let helpers = BACKEND_HELPERS.iter().filter(|(backend, _)| uses(backend));
    let helpers = helpers.flat_map(|(_, helpers)| *helpers).filter(|helper| !uses(helper));
    requires.extend(helpers.map(|helper| helper.to_string()));

    // An sdist has its version in PKG-INFO, where the plugins look next.
    let asks_git =
        (!pyproject.has("project") || pyproject.is_dynamic("version")) && !survey.has("PKG-INFO");
    // pdm-backend can also read the version from a file.
    let asks_git =
        asks_git && pyproject.text("tool.pdm.version.source").is_none_or(|it| it == "scm");
    let plugin = VERSION_PLUGINS.iter().find(|(plugin, _)| asks_git && uses(plugin));
    let has_extensions = pyproject.has("tool.setuptools.ext-modules")
        || pyproject.has("tool.poetry.build")
        || ["Extension", "ext_modules", "cffi_modules"]
            .iter()
            .any(|word| setup.script.contains(word));
    let requires =
        requires.into_iter().map(|line| with_uv_source(survey, pyproject, line)).collect();
    let has_bom = |file: &&str| survey.read(file).is_ok_and(|file| file.has_bom);
    Ok(Wheel {
        files_with_bom: [Pyproject::FILE, "setup.cfg"].into_iter().filter(has_bom).collect(),
        compilers: Compilers::of_package(survey, pyproject, has_extensions, uses)?,
        version_variable: plugin.map(|(_, variable)| *variable),
        module,
        requires,
        imports,
    })
}

/// A build requirement with the source that `tool.uv.sources` gives it. Without that, an index's package
/// of the same name would be taken.
fn with_uv_source(survey: &Survey, pyproject: &Pyproject, line: String) -> String {
    let mut sources = pyproject.entries("tool.uv.sources").into_iter();
    let found = sources.find(|(name, _)| package_name(name) == package_name(&line));
    let Some((name, source)) = found.filter(|(_, it)| it.get("workspace").is_none()) else {
        return line;
    };
    let field = |key: &str| source.get(key).and_then(Value::as_str);
    let suffix = |start: &str, value: Option<&str>| {
        value.map(|it| format!("{start}{it}")).unwrap_or_default()
    };
    let inside = suffix("#subdirectory=", field("subdirectory"));
    match (field("git"), field("url"), field("path")) {
        (Some(git), ..) => {
            let revision = suffix("@", ["rev", "tag", "branch"].into_iter().find_map(field));
            format!("{name} @ git+{git}{revision}{inside}")
        }
        (_, Some(url), _) => format!("{name} @ {url}{inside}"),
        (.., Some(path)) => Path::new(".").join(&survey.within).join(path).display().to_string(),
        _ => line,
    }
}
