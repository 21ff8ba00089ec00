# Run `source bin/activate.csh` in csh or tcsh, and `deactivate` to undo it.

if ($?_OLD_VIRTUAL_PATH) eval deactivate

alias deactivate 'setenv PATH "$_OLD_VIRTUAL_PATH"; set prompt = "$_OLD_VIRTUAL_PROMPT"; unset _OLD_VIRTUAL_PATH _OLD_VIRTUAL_PROMPT; unsetenv VIRTUAL_ENV; unalias deactivate; rehash'

setenv VIRTUAL_ENV '@FOLDER@'
set _OLD_VIRTUAL_PATH = "$PATH"
setenv PATH "$VIRTUAL_ENV/bin:$PATH"
if (! $?prompt) set prompt = ""
set _OLD_VIRTUAL_PROMPT = "$prompt"
if (! $?VIRTUAL_ENV_DISABLE_PROMPT) set prompt = "($VIRTUAL_ENV:t) $prompt"
rehash
