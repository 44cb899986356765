FROM python:3.13-slim
COPY pyproject.toml README.md /src/
COPY stepstore /src/stepstore
RUN pip install --no-cache-dir '/src[server]' && useradd --create-home stepstore
USER stepstore
WORKDIR /home/stepstore
CMD ["stepstore", "--help"]
