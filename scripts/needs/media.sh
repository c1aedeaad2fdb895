# The media extra, Tesseract, a voice for test speech, and the smallest Whisper model.
need tesseract-ocr:tesseract espeak-ng:espeak-ng
.venv/bin/uv pip install --quiet --python .venv av==19.2.0 ctranslate2==4.9.6 faster-whisper==1.2.1 \
    huggingface-hub==2.10.0 onnxruntime==1.32.0 safetensors==0.8.0 tokenizers==0.23.3
# A hub cache of the tests' own, so that they can name the model as a user does.
export FUMEHOOD_TEST_HUB=$PWD/.venv/hub
HF_HUB_CACHE=$FUMEHOOD_TEST_HUB HF_HUB_DISABLE_PROGRESS_BARS=1 .venv/bin/python -c \
    'from fumehood.media import whisper; whisper.find("openai/whisper-tiny", may_download=True)'
