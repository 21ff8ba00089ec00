# Run `source bin/activate` in bash or zsh, and `deactivate` to undo it.

if command -v deactivate > /dev/null 2>&1 && [ -n "${VIRTUAL_ENV-}" ]; then
    deactivate || :
fi

deactivate() {
    if [ -n "${_OLD_VIRTUAL_PATH+set}" ]; then export PATH="$_OLD_VIRTUAL_PATH"; fi
    if [ -n "${_OLD_VIRTUAL_PYTHONHOME+set}" ]; then export PYTHONHOME="$_OLD_VIRTUAL_PYTHONHOME"; fi
    if [ -n "${_OLD_VIRTUAL_PS1+set}" ]; then PS1=$_OLD_VIRTUAL_PS1; fi
    unset VIRTUAL_ENV VIRTUAL_ENV_PROMPT _OLD_VIRTUAL_PATH _OLD_VIRTUAL_PYTHONHOME _OLD_VIRTUAL_PS1
    unset -f deactivate
    hash -r 2> /dev/null || :
}

export VIRTUAL_ENV='@FOLDER@'
export VIRTUAL_ENV_PROMPT="${VIRTUAL_ENV##*/}"
_OLD_VIRTUAL_PATH=$PATH
export PATH="$VIRTUAL_ENV/bin:$PATH"
if [ -n "${PYTHONHOME+set}" ]; then
    _OLD_VIRTUAL_PYTHONHOME=$PYTHONHOME
    unset PYTHONHOME
fi
if [ -z "${VIRTUAL_ENV_DISABLE_PROMPT-}" ]; then
    _OLD_VIRTUAL_PS1=${PS1-}
    PS1="($VIRTUAL_ENV_PROMPT) ${PS1-}"
fi
hash -r 2> /dev/null || :
