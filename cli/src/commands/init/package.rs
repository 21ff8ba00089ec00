//! A Python project: `pyproject.toml`, or `setup.py`.

use mlb_fetchers::package_name;
use toml::Value;

use super::compilers;
use super::setuptools::Setup;
use super::survey::Survey;
use crate::error::Result;

const PYPROJECT: &str = "pyproject.toml";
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
    /// Lines of a requirements file, or `None` if only the wheel will tell.
    pub(super) dependencies: Option<Vec<String>>,
    /// Whether the dependencies are listed in `pyproject.toml`, where a source can read them.
    pub(super) lists_dependencies: bool,
    /// How to build the wheel. It is `None` for an application, which only lists dependencies.
    pub(super) wheel: Option<Wheel>,
}

pub(super) struct Wheel {
    pub(super) requires: Vec<String>,
    /// What `setup.py` imports, and expects to find installed.
    pub(super) imports: Vec<&'static str>,
    pub(super) compilers: Vec<&'static str>,
    pub(super) version_variable: Option<&'static str>,
    /// The files that start with a byte-order mark, on which pip and setuptools fail.
    pub(super) files_with_bom: Vec<&'static str>,
}

struct Pyproject(Value);

impl Pyproject {
    fn read(survey: &Survey) -> Result<Self> {
        let text = survey.text_of(PYPROJECT)?;
        let table = text.parse::<toml::Table>().map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            survey.error_in(PYPROJECT, format_args!("line {line}: {}", error.message()))
        })?;
        Ok(Self(table.into()))
    }

    fn get(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(&self.0, |table, key| table.get(key))
    }

    fn has(&self, path: &str) -> bool {
        self.get(path).is_some()
    }

    /// The strings at a dotted path, which may hold a list or a single one.
    fn texts(&self, path: &str) -> Option<Vec<String>> {
        let value = self.get(path)?;
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        Some(items.iter().filter_map(Value::as_str).map(|text| text.trim().to_owned()).collect())
    }

    fn lists_dependencies(&self) -> bool {
        self.has("project") && !self.is_dynamic("dependencies")
    }

    fn is_dynamic(&self, field: &str) -> bool {
        self.texts("project.dynamic").unwrap_or_default().iter().any(|name| name == field)
    }
}

impl Package {
    pub(super) fn find(survey: &mut Survey) -> Result<Option<Self>> {
        let pyproject = Pyproject::read(survey)?;
        // Many a pyproject.toml holds only the settings of a linter.
        let is_project =
            ["project", "build-system", "tool.poetry"].iter().any(|key| pyproject.has(key));
        survey.found.extend(is_project.then_some(PYPROJECT));
        if survey.find(&["setup.py"]).is_none() && !is_project {
            return Ok(None);
        }
        let setup = Setup::read(survey)?;
        let name = pyproject.get("project.name").or(pyproject.get("tool.poetry.name"));
        let name = name.and_then(Value::as_str);
        Ok(Some(Self {
            name: name.map(Into::into),
            lists_dependencies: pyproject.lists_dependencies(),
            dependencies: dependencies(&pyproject, &setup),
            wheel: makes_wheel(survey, &pyproject, name).then(|| wheel(survey, &pyproject, &setup)),
        }))
    }
}

fn makes_wheel(survey: &Survey, pyproject: &Pyproject, name: Option<&str>) -> bool {
    let is_off = |key: &&str| pyproject.get(key).and_then(Value::as_bool) == Some(false);
    let module = package_name(name.unwrap_or_default());
    let modules = [
        "setup.py".into(),
        format!("{module}.py"),
        format!("{module}/__init__.py"),
        format!("src/{module}.py"),
        format!("src/{module}/__init__.py"),
    ];
    !["tool.uv.package", "tool.poetry.package-mode"].iter().any(is_off)
        && (["build-system", "tool.setuptools"].iter().any(|key| pyproject.has(key))
            || modules.iter().any(|file| survey.has(file)))
}

fn dependencies(pyproject: &Pyproject, setup: &Setup) -> Option<Vec<String>> {
    if pyproject.lists_dependencies() {
        return Some(pyproject.texts("project.dependencies").unwrap_or_default());
    }
    let files = pyproject
        .texts("tool.setuptools.dynamic.dependencies.file")
        .or_else(|| pyproject.texts("tool.hatch.metadata.hooks.requirements_txt.files"));
    if let Some(files) = files {
        return Some(files.iter().map(|file| format!("-r {file}")).collect());
    }
    let backend = pyproject.get("build-system.build-backend").and_then(Value::as_str);
    let is_setuptools = backend.is_none_or(|backend| backend.starts_with("setuptools"));
    (is_setuptools && !pyproject.has("tool.poetry"))
        .then(|| setup.requirements("install_requires"))
        .flatten()
}

fn wheel(survey: &Survey, pyproject: &Pyproject, setup: &Setup) -> Wheel {
    let declared = pyproject.texts("build-system.requires");

    let mut requires = declared.unwrap_or_else(|| vec!["setuptools".into()]);
    requires.extend(setup.requirements("setup_requires").unwrap_or_default());
    let mut names: Vec<_> = requires.iter().map(|line| package_name(line)).collect();
    let is_undeclared = |name: &&str| !names.contains(&package_name(name));
    let imports: Vec<_> = setup.imported_packages().filter(is_undeclared).collect();
    names.extend(imports.iter().map(|name| package_name(name)));
    let uses = |name: &str| names.iter().any(|used| used == name);

    let helpers = BACKEND_HELPERS.iter().filter(|(backend, _)| uses(backend));
    let helpers = helpers.flat_map(|(_, helpers)| *helpers).filter(|helper| !uses(helper));
    requires.extend(helpers.map(|helper| helper.to_string()));

    // An sdist has its version in PKG-INFO, where the plugins look next.
    let asks_git =
        (!pyproject.has("project") || pyproject.is_dynamic("version")) && !survey.has("PKG-INFO");
    let plugin = VERSION_PLUGINS.iter().find(|(plugin, _)| asks_git && uses(plugin));
    let has_extensions = pyproject.has("tool.setuptools.ext-modules")
        || pyproject.has("tool.poetry.build")
        || ["Extension", "ext_modules", "cffi_modules"]
            .iter()
            .any(|word| setup.script.contains(word));
    let has_bom = |file: &&str| survey.read(file).is_ok_and(|file| file.has_bom);
    Wheel {
        files_with_bom: [PYPROJECT, "setup.cfg"].into_iter().filter(has_bom).collect(),
        compilers: compilers::needed(&survey.folder, has_extensions, uses),
        version_variable: plugin.map(|(_, variable)| *variable),
        requires,
        imports,
    }
}
